// The forms of a log line.
#pragma once

#include <chrono>
#include <string>
#include <string_view>

#include "config/server_settings.h"

namespace outrider::server {

struct LogEntry {
  std::chrono::system_clock::time_point time;
  std::string_view level;  // "info"
  int priority = 0;        // syslog's
  std::string_view request_id;
  std::string_view message;
};

// Valid UTF-8 in which whatever could end a line or steer a terminal is an escape, as JSON writes it.
[[nodiscard]] std::string as_one_line(std::string_view text);

// With its line feed. `format` is not kAuto.
[[nodiscard]] std::string format_log_line(const LogEntry& entry, config::LogFormat format);

}  // namespace outrider::server
