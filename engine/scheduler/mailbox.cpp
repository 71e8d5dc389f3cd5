#include "engine/scheduler/mailbox.h"

#include <algorithm>
#include <cmath>
#include <utility>

#include "engine/concat.h"

namespace outrider::engine {
namespace {

constexpr double kMaxRetrySeconds = 60;
constexpr double kMinShortageRetrySeconds = 5;

// About as long as a quarter of the queue takes, so that those who come back do not all fight over one place.
int retry_seconds(const EngineStats& stats, uint64_t num_finished, int num_queued) {
  const double busy_seconds = stats.prompt_seconds + stats.generation_seconds;
  const double seconds_each = num_finished > 0 ? busy_seconds / static_cast<double>(num_finished) : 0;
  const double least = stats.is_short_of_memory ? kMinShortageRetrySeconds : 1;
  return static_cast<int>(std::clamp(std::ceil(seconds_each * (1 + num_queued / 4.0)), least, kMaxRetrySeconds));
}

}  // namespace

void Mailbox::post(std::unique_ptr<Job> job) {
  std::unique_lock lock(mutex_);
  if (!closing_) {
    check_room(job->sequence().num_prompt_tokens);
    num_arrived_tokens_ += job->sequence().num_prompt_tokens;
    arrivals_.push_back(std::move(job));
    if (!progress_time_) progress_time_ = Clock::now();
    return;
  }
  Output output{.finish = closing_};
  lock.unlock();
  job->channel()->write(std::move(output));
}

// Those that are about to get a free slot do not count as waiting.
void Mailbox::check_room(int num_prompt_tokens) {
  const int num_free_slots = published_.is_short_of_memory ? 0 : max_running_ - published_.num_running;
  const int num_queued = published_.num_queued + static_cast<int>(arrivals_.size());
  const bool has_place = num_queued - num_free_slots < max_queued_;
  if (has_place && num_waiting_tokens_ + num_arrived_tokens_ + num_prompt_tokens <= max_queued_tokens_) return;
  ++num_refusals_;
  throw QueueFull(
      concat(published_.is_short_of_memory ? "memory is short" : "the server is busy", ", and its queue of ",
             has_place ? max_queued_tokens_ : max_queued_, has_place ? " prompt tokens" : " requests", " is full"),
      retry_seconds(published_, num_finished_, num_queued));
}

EngineStats Mailbox::stats() const {
  const std::lock_guard lock(mutex_);
  EngineStats stats = published_;
  stats.num_queued += static_cast<int>(arrivals_.size());
  stats.num_refusals = num_refusals_;
  if (progress_time_) stats.stalled_seconds = seconds_between(*progress_time_, Clock::now());
  return stats;
}

std::vector<std::unique_ptr<Job>> Mailbox::take_arrivals() {
  const std::lock_guard lock(mutex_);
  published_.num_queued += static_cast<int>(arrivals_.size());
  num_waiting_tokens_ += std::exchange(num_arrived_tokens_, 0);
  return std::exchange(arrivals_, {});
}

void Mailbox::publish(const EngineStats& stats, uint64_t num_finished, int64_t num_waiting_tokens) {
  const std::lock_guard lock(mutex_);
  published_ = stats;
  num_finished_ = num_finished;
  num_waiting_tokens_ = num_waiting_tokens;
}

void Mailbox::note_work() {
  const std::lock_guard lock(mutex_);
  if (!progress_time_) progress_time_ = Clock::now();
}

void Mailbox::note_progress(bool has_more_work) {
  const std::lock_guard lock(mutex_);
  progress_time_ = has_more_work || !arrivals_.empty() ? std::optional(Clock::now()) : std::nullopt;
}

void Mailbox::close(const Finish& finish) {
  const std::lock_guard lock(mutex_);
  closing_ = finish;
}

}  // namespace outrider::engine
