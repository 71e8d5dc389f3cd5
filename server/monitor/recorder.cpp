#include "server/monitor/recorder.h"

#include <mutex>

#include "server/monitor/request_totals.h"

namespace outrider::server::monitor {

// One lock, held for a few additions, so that a scrape never sees a request in one histogram and not in another.
struct Recorder::Impl {
  std::mutex mutex;
  RequestTotals totals;
};

Recorder::Recorder() : impl_(std::make_unique<Impl>()) {}
Recorder::~Recorder() = default;

void Recorder::note_first_token(double seconds) {
  const std::lock_guard lock(impl_->mutex);
  impl_->totals.first_token_seconds.add(seconds);
}

// Tokens that come together, as accepted drafts do, share their wait equally.
void Recorder::note_later_tokens(int num_tokens, double seconds) {
  if (num_tokens <= 0) return;
  const std::lock_guard lock(impl_->mutex);
  impl_->totals.inter_token_seconds.add(seconds, num_tokens);
}

void Recorder::note_finish(const engine::Finish& finish, double seconds) {
  const std::lock_guard lock(impl_->mutex);
  RequestTotals& totals = impl_->totals;
  ++totals.num_finished.at(static_cast<size_t>(finish.reason));
  // One that was cut off would pass for a quick one.
  if (finish.reason == engine::FinishReason::kCancelled || finish.reason == engine::FinishReason::kError) return;
  totals.queue_seconds.add(finish.queue_seconds);
  totals.request_seconds.add(seconds);
  totals.prompt_tokens.add(finish.num_prompt_tokens);
  totals.generated_tokens.add(finish.num_generated_tokens);
}

void Recorder::note_abandoned() {
  const std::lock_guard lock(impl_->mutex);
  ++impl_->totals.num_abandoned;
}

void Recorder::note_response(std::string_view route, int status) {
  const std::lock_guard lock(impl_->mutex);
  auto& by_route = impl_->totals.num_responses;
  auto found = by_route.find(route);
  if (found == by_route.end()) found = by_route.try_emplace(std::string(route)).first;
  ++found->second[status];
}

RequestTotals Recorder::totals() const {
  const std::lock_guard lock(impl_->mutex);
  return impl_->totals;
}

}  // namespace outrider::server::monitor
