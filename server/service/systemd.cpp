#include "server/service/systemd.h"

#include <sys/socket.h>
#include <systemd/sd-daemon.h>

#include <stdexcept>
#include <string>
#include <system_error>

#include "server/service/log_line.h"

namespace outrider::server::systemd {
namespace {

void notify(const std::string& assignments) { sd_notify(/*unset_environment=*/0, assignments.c_str()); }

// A line feed in a model's name would start another assignment.
std::string status_assignment(std::string_view status) { return "STATUS=" + as_one_line(status); }

template <typename Duration>
std::string in_microseconds(Duration time) {
  return std::to_string(std::chrono::duration_cast<std::chrono::microseconds>(time).count());
}

}  // namespace

std::vector<http::Listener> take_listeners() {
  const int count = sd_listen_fds(/*unset_environment=*/1);
  if (count < 0) throw std::system_error(-count, std::generic_category(), "cannot take the sockets in LISTEN_FDS");
  std::vector<http::Listener> listeners;
  for (int number = SD_LISTEN_FDS_START; number < SD_LISTEN_FDS_START + count; ++number) {
    if (sd_is_socket(number, AF_UNSPEC, SOCK_STREAM, /*listening=*/1) <= 0) {
      throw std::runtime_error("systemd passed a socket that does not listen; use ListenStream= and Accept=no");
    }
    listeners.emplace_back(http::Descriptor(number));
  }
  return listeners;
}

std::optional<std::chrono::microseconds> watchdog_time() {
  uint64_t microseconds = 0;
  if (sd_watchdog_enabled(/*unset_environment=*/0, &microseconds) <= 0) return std::nullopt;
  return std::chrono::microseconds(microseconds);
}

void feed_watchdog() { notify("WATCHDOG=1"); }

void report_status(std::string_view status) { notify(status_assignment(status)); }

void report_ready(std::string_view status) { notify("READY=1\n" + status_assignment(status)); }

// The time is what Type=notify-reload asks for. steady_clock is CLOCK_MONOTONIC.
void report_reloading() {
  notify("RELOADING=1\nMONOTONIC_USEC=" + in_microseconds(std::chrono::steady_clock::now().time_since_epoch()));
}

void report_stopping(std::string_view status) { notify("STOPPING=1\n" + status_assignment(status)); }

void ask_for_time(std::chrono::seconds time) { notify("EXTEND_TIMEOUT_USEC=" + in_microseconds(time)); }

}  // namespace outrider::server::systemd
