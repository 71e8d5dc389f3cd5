#include "engine/scheduler/step_loop.h"

#include <algorithm>
#include <utility>

#include "engine/concat.h"

namespace outrider::engine {
namespace {

// A faulty device must not index the tokenizer's tables.
void check_results(const std::vector<kernels::SampleResult>& results, size_t num_expected, int vocab_size) {
  if (results.size() != num_expected) {
    throw kernels::BackendError(concat("the device sampled ", results.size(), " tokens instead of ", num_expected));
  }
  const auto check = [vocab_size](const kernels::TokenLogprob& entry) {
    if (entry.token >= 0 && entry.token < vocab_size) return;
    throw kernels::BackendError(concat("the device sampled ", entry.token, ", which is not a token"));
  };
  for (const kernels::SampleResult& result : results) {
    check(result.chosen);
    std::ranges::for_each(result.top, check);
  }
}

}  // namespace

StepLoop::StepLoop(Stepper& stepper, Caches& caches, StepBudget budget, const JobContext& context)
    : stepper_(stepper), scheduler_(budget, caches), context_(context) {
  scheduler_.grow_ahead();
}

std::unique_ptr<Generation> StepLoop::submit(Request request, std::function<void()> on_output) {
  const auto channel = std::make_shared<Channel>(doorbell_, std::move(on_output));
  auto job = std::make_unique<Job>(std::move(request), context_, channel);
  std::optional<Finish> shutdown;
  {
    const std::lock_guard lock(mutex_);
    shutdown = shutdown_;
    if (!shutdown) arrivals_.push_back(std::move(job));
  }
  if (shutdown) channel->write(std::nullopt, std::move(shutdown));
  doorbell_->ring();
  return make_generation(channel);
}

EngineStats StepLoop::stats() const {
  const std::lock_guard lock(mutex_);
  EngineStats stats = published_;
  stats.num_queued += static_cast<int>(arrivals_.size());
  return stats;
}

bool StepLoop::advance() {
  do {
    if (doorbell_->answer()) take_news();
  } while (launch_step() && std::ssize(queued_) < stepper_.max_queued_steps());
  if (queued_.empty()) {
    publish_stats();
    return false;
  }
  scheduler_.grow_ahead();
  collect_step();
  return true;
}

void StepLoop::take_news() {
  {
    const std::lock_guard lock(mutex_);
    published_.num_queued += static_cast<int>(arrivals_.size());
    for (std::unique_ptr<Job>& job : arrivals_) {
      job->sequence().id = next_id_;
      scheduler_.add(job->sequence());
      jobs_.emplace(next_id_++, std::move(job));
    }
    arrivals_.clear();
  }
  for (auto next = jobs_.begin(); next != jobs_.end();) {
    Job& job = *next->second;
    job.sequence().is_paused = job.channel()->is_full();
    const bool is_cancelled = job.channel()->is_closed();
    if (is_cancelled) scheduler_.remove(job.sequence());
    next = is_cancelled ? jobs_.erase(next) : std::next(next);
  }
}

bool StepLoop::launch_step() {
  Step step = scheduler_.next_step();
  if (step.entries.empty()) return false;
  const Clock::time_point now = Clock::now();
  for (const StepEntry& entry : step.entries) {
    if (!entry.is_decode) jobs_.at(entry.sequence_id)->note_launch(now);
  }
  publish_stats();
  stepper_.launch(step.layout, step.samples);
  queued_.push_back({std::move(step), now});
  return true;
}

void StepLoop::collect_step() {
  std::vector<kernels::SampleResult> results = stepper_.collect();
  const Clock::time_point now = Clock::now();
  const Step& step = queued_.front().step;
  check_results(results, step.samples.size(), context_.tokenizer.vocab_size());
  kernels::SampleResult* next_result = results.data();
  for (size_t i = 0; i < step.entries.size(); ++i) {
    apply(step.entries[i], step.layout.runs[i], step.entries[i].samples ? next_result++ : nullptr, now);
  }
  count_time(queued_.front(), now);

  // First the counters, so that whoever has a reply finds it counted.
  publish_stats();
  for (Delivery& delivery : deliveries_) delivery.channel->write(std::move(delivery.token), std::move(delivery.finish));
  deliveries_.clear();
  for (const StepEntry& entry : step.entries) {
    const auto found = jobs_.find(entry.sequence_id);
    if (found != jobs_.end()) found->second->sequence().is_paused = found->second->channel()->is_full();
  }
  queued_.pop_front();
}

void StepLoop::apply(const StepEntry& entry, const kernels::Run& run, kernels::SampleResult* result,
                     Clock::time_point now) {
  const auto found = jobs_.find(entry.sequence_id);
  if (found == jobs_.end()) return;  // it ended after this step was queued
  Job& job = *found->second;
  totals_.num_prompt_tokens += job.note_computed(run.first_position + run.num_rows);
  if (result == nullptr && !entry.is_last) return;

  Delivery& delivery = deliveries_.emplace_back(Delivery{job.channel()});
  if (result != nullptr) {
    delivery.token = job.accept(std::move(*result), now);
    ++totals_.num_generated_tokens;
  }
  if (const std::optional<FinishReason> reason = job.finish_reason(entry.is_last)) {
    delivery.finish = job.finish(*reason, now);
    scheduler_.remove(job.sequence());
    jobs_.erase(found);
  }
}

// A step's time is shared between prompts and generation by their rows.
void StepLoop::count_time(const QueuedStep& queued, Clock::time_point now) {
  const double seconds = seconds_between(std::max(queued.launch_time, last_collect_time_), now);
  const auto num_decodes = std::ranges::count_if(queued.step.entries, &StepEntry::is_decode);
  const double decode_share = static_cast<double>(num_decodes) / queued.step.layout.num_rows();
  totals_.generation_seconds += seconds * decode_share;
  totals_.prompt_seconds += seconds * (1 - decode_share);
  ++totals_.num_steps;
  last_collect_time_ = now;
}

void StepLoop::publish_stats() {
  // A sequence whose last step is queued has left the scheduler, but still runs.
  totals_.num_running = static_cast<int>(jobs_.size()) - scheduler_.num_waiting();
  totals_.num_queued = scheduler_.num_waiting();
  totals_.num_context_tokens_used = scheduler_.num_cached_tokens();
  const std::lock_guard lock(mutex_);
  published_ = totals_;
}

void StepLoop::drain() {
  while (!queued_.empty()) collect_step();
}

void StepLoop::shut_down(FinishReason reason, const std::string& error) {
  {
    const std::lock_guard lock(mutex_);
    shutdown_ = Finish{.reason = reason, .detail = error};
  }
  take_news();
  const auto jobs = std::exchange(jobs_, {});
  for (const auto& [id, job] : jobs) scheduler_.remove(job->sequence());
  publish_stats();
  for (const auto& [id, job] : jobs) job->channel()->write(std::nullopt, job->finish(reason, Clock::now(), error));
}

}  // namespace outrider::engine
