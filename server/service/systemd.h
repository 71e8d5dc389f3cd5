// What passes between the server and systemd. Without systemd, none of it does anything.
#pragma once

#include <chrono>
#include <optional>
#include <string_view>
#include <vector>

#include "server/http/listener.h"

namespace outrider::server::systemd {

// Those of a socket unit. It changes the environment, so call it before there are threads. Throws std::runtime_error.
[[nodiscard]] std::vector<http::Listener> take_listeners();

// WatchdogSec=, if the unit has it.
[[nodiscard]] std::optional<std::chrono::microseconds> watchdog_time();
void feed_watchdog();

// Each status is the line that `systemctl status` shows.
void report_status(std::string_view status);
void report_ready(std::string_view status);
void report_reloading();
void report_stopping(std::string_view status);
// Starting or stopping may take this much longer, from now.
void ask_for_time(std::chrono::seconds time);

}  // namespace outrider::server::systemd
