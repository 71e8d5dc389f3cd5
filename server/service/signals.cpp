#include "server/service/signals.h"

#include <semaphore.h>
#include <unistd.h>

#include <atomic>
#include <cerrno>
#include <csignal>
#include <cstdlib>
#include <ctime>

namespace outrider::server::signals {
namespace {

// Signal handlers use these, hence a POSIX semaphore and lock-free atomics.
struct Requests {
  Requests() { sem_init(&bell, 0, 0); }

  sem_t bell{};
  std::atomic<int> num_stops = 0;
  std::atomic<int> exit_status = EXIT_SUCCESS;
  std::atomic<bool> wants_reload = false;
} requests;

void on_signal(int signal) {
  const int interrupted_errno = errno;
  if (signal == SIGHUP) {
    requests.wants_reload = true;
    nudge();
  } else {
    request_stop(EXIT_SUCCESS);
  }
  errno = interrupted_errno;
}

}  // namespace

void install_handlers() {
  for (const int signal : {SIGINT, SIGTERM, SIGHUP}) std::signal(signal, on_signal);
  std::signal(SIGPIPE, SIG_IGN);
  std::signal(SIGXFSZ, SIG_IGN);  // a slot that is past the limit on files fails only its own save
}

void request_stop(int exit_status) {
  if (exit_status != EXIT_SUCCESS) requests.exit_status = exit_status;
  ++requests.num_stops;
  nudge();
}

int num_stop_requests() { return requests.num_stops; }

int exit_status() { return requests.exit_status; }

bool take_reload_request() { return requests.wants_reload.exchange(false); }

void sleep_for(std::chrono::milliseconds time) {
  const std::chrono::nanoseconds end = std::chrono::steady_clock::now().time_since_epoch() + time;
  const timespec deadline{.tv_sec = end.count() / std::nano::den, .tv_nsec = end.count() % std::nano::den};
  sem_clockwait(&requests.bell, CLOCK_MONOTONIC, &deadline);
}

void nudge() { sem_post(&requests.bell); }

void exit_within(std::chrono::seconds time) {
  std::signal(SIGALRM, [](int) { std::_Exit(exit_status()); });
  alarm(static_cast<unsigned>(time.count()));
}

}  // namespace outrider::server::signals
