#include "server/api/tally.h"

#include "server/api/error.h"

namespace outrider::server::api {

Tally::~Tally() {
  for (size_t i = 0; i < num_open_parts_; ++i) {
    if (failure_) {
      recorder_.note_finish({.reason = *failure_}, seconds_since_arrival());
    } else {
      recorder_.note_abandoned();
    }
  }
}

void Tally::check(const engine::Finish& finish) {
  using enum engine::FinishReason;
  if (finish.reason != kError && finish.reason != kCancelled) return;
  note_failure(finish.reason);
  throw finish.reason == kError ? ApiError(500, finish.detail) : ApiError(503, "The server is shutting down");
}

void Tally::count(const engine::Finish& finish) {
  check(finish);
  recorder_.note_finish(finish, seconds_since_arrival());
  --num_open_parts_;
}

void Tally::note_failure(engine::FinishReason reason) {
  if (!failure_) failure_ = reason;
}

double Tally::seconds_since_arrival() const {
  return std::chrono::duration<double>(std::chrono::steady_clock::now() - arrival_).count();
}

const char* Tally::outcome() const {
  if (failure_) return "failed";
  return num_open_parts_ > 0 ? "abandoned" : "finished";
}

}  // namespace outrider::server::api
