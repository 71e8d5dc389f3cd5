// What the supervisor is asked to do, by signals and by other threads.
#pragma once

#include <chrono>

namespace outrider::server::signals {

// From here on SIGINT and SIGTERM request a stop with status 0, SIGHUP requests a reload, and SIGPIPE is ignored.
void install_handlers();

// Safe from any thread. A failure's status stands, whatever came before or comes after.
void request_stop(int exit_status);
[[nodiscard]] int num_stop_requests();
[[nodiscard]] int exit_status();
// Whether a SIGHUP has come since the last call.
[[nodiscard]] bool take_reload_request();

// For one thread. Returns early after a request or a nudge.
void sleep_for(std::chrono::milliseconds time);
void nudge();

// Ends the process with exit_status() if it still lives by then.
void exit_within(std::chrono::seconds time);

}  // namespace outrider::server::signals
