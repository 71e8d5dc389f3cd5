#include "server/cli/stop_request.h"

#include <semaphore.h>

#include <atomic>
#include <csignal>
#include <cstdlib>

namespace outrider::cli {
namespace {

constexpr int kNotRequested = -1;

// Signal handlers use these, hence a POSIX semaphore and lock-free atomics.
struct StopState {
  StopState() { sem_init(&requested, 0, 0); }

  sem_t requested{};
  std::atomic<int> exit_status = kNotRequested;
  std::atomic<bool> is_awaited = false;
} state;

void on_stop_signal(int /*signal*/) {
  request_stop(EXIT_SUCCESS);
  if (!state.is_awaited.exchange(false)) std::_Exit(state.exit_status);
}

}  // namespace

void exit_on_stop_signals() {
  std::signal(SIGINT, on_stop_signal);
  std::signal(SIGTERM, on_stop_signal);
}

void request_stop(int exit_status) {
  int expected = kNotRequested;
  if (state.exit_status.compare_exchange_strong(expected, exit_status)) sem_post(&state.requested);
}

int wait_for_stop_request() {
  state.is_awaited = true;
  while (sem_wait(&state.requested) != 0) {
    // Interrupted by a signal.
  }
  state.is_awaited = false;
  return state.exit_status;
}

}  // namespace outrider::cli
