// What ends the server: SIGINT, SIGTERM, or a failure on another thread.
#pragma once

namespace outrider::cli {

// From here on the signals end the process at once, with status 0. For start-up, when there is nothing to finish.
void exit_on_stop_signals();
// Safe from any thread. The first request decides the exit status.
void request_stop(int exit_status);
// Waits for a signal or for request_stop, and returns the exit status. A later signal ends the process at once.
[[nodiscard]] int wait_for_stop_request();

}  // namespace outrider::cli
