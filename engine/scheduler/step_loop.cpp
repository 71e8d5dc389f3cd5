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
    if (!result.stands) continue;
    check(result.chosen);
    std::ranges::for_each(result.top, check);
  }
}

// The first row's result, and those of the rows whose drafts were accepted.
std::span<kernels::SampleResult> standing(std::span<kernels::SampleResult> results) {
  const auto count =
      static_cast<size_t>(std::ranges::find(results, false, &kernels::SampleResult::stands) - results.begin());
  if (count == 0 && !results.empty()) throw kernels::BackendError("the device rejected a token that was no draft");
  return results.first(count);
}

}  // namespace

StepLoop::StepLoop(Stepper& stepper, Caches& caches, StepBudget budget, const JobContext& context, Drafter* drafter,
                   Drafting drafting)
    : stepper_(stepper), scheduler_(budget, caches), context_(context) {
  if (drafter != nullptr && drafting.policy)
    rounds_.emplace(*drafter, std::move(drafting), stepper.backend(), scheduler_);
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
  if (shutdown) channel->write({.finish = std::move(shutdown)});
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
  deliver();
  if (queued_.empty()) {
    counted_until_.reset();
    publish_stats();
    return false;
  }
  scheduler_.grow_ahead();
  // After a round the device is idle, so it gets its next step before the readers are woken.
  const bool is_device_waiting = stepper_.max_queued_steps() > 1 && queued_.front().round.has_drafts();
  collect_step();
  if (!is_device_waiting) deliver();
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
    if (job.channel()->is_stopped()) {
      deliveries_.push_back(
          {job.channel(), next->first, {.finish = job.finish(FinishReason::kStopString, Clock::now())}});
    }
    const bool is_cancelled = job.channel()->is_closed() || job.channel()->is_stopped();
    if (is_cancelled) scheduler_.remove(job.sequence());
    next = is_cancelled ? jobs_.erase(next) : std::next(next);
  }
}

bool StepLoop::launch_step() {
  if (rounds_ && !queued_.empty() && (queued_.back().round.has_drafts() || rounds_->is_due())) return false;
  const Clock::time_point now = Clock::now();
  const std::vector<Sequence*> decoding = scheduler_.begin_step();
  Round round = rounds_ ? rounds_->begin(decoding, /*may_draft=*/queued_.empty()) : Round{};
  Step step = scheduler_.end_step(decoding);
  if (step.entries.empty()) return false;
  for (const StepEntry& entry : step.entries) {
    if (!entry.is_decode) jobs_.at(entry.sequence_id)->note_launch(now);
  }
  if (!counted_until_) counted_until_ = now;
  publish_stats();
  stepper_.launch(step.layout, step.samples);
  queued_.push_back({std::move(step), std::move(round)});
  return true;
}

void StepLoop::collect_step() {
  std::vector<kernels::SampleResult> results = stepper_.collect();
  const Clock::time_point now = Clock::now();
  auto& [step, round] = queued_.front();
  check_results(results, step.samples.size(), context_.tokenizer.vocab_size());
  std::span<kernels::SampleResult> rest = results;
  for (size_t i = 0; i < step.entries.size(); ++i) {
    const kernels::Run& run = step.layout.runs[i];
    const size_t num_results = step.entries[i].samples ? 1 + run.num_drafts : 0;
    const std::span<kernels::SampleResult> own = standing(rest.first(num_results));
    rest = rest.subspan(num_results);
    if (run.num_drafts > 0) round.entries[i].num_accepted = static_cast<int>(own.size()) - 1;
    apply(step.entries[i], run, own, now);
  }
  count_time(queued_.front(), now);
  queued_.pop_front();
}

void StepLoop::deliver() {
  if (deliveries_.empty()) return;
  // First the counters, so that whoever has a reply finds it counted.
  publish_stats();
  for (Delivery& delivery : deliveries_) {
    delivery.channel->write(std::move(delivery.output));
    const auto found = jobs_.find(delivery.sequence_id);
    if (found != jobs_.end()) found->second->sequence().is_paused = delivery.channel->is_full();
  }
  deliveries_.clear();
}

void StepLoop::apply(const StepEntry& entry, const kernels::Run& run, std::span<kernels::SampleResult> results,
                     Clock::time_point now) {
  const auto found = jobs_.find(entry.sequence_id);
  if (found == jobs_.end()) return;  // it ended after this step was queued
  Job& job = *found->second;
  totals_.num_prompt_tokens += job.note_computed(run.first_position + run.num_rows);
  if (results.empty() && !entry.is_last) return;

  Output& output = deliveries_.emplace_back(Delivery{job.channel(), entry.sequence_id}).output;
  output.tokens.reserve(results.size());
  for (kernels::SampleResult& result : results) {
    output.tokens.push_back(job.accept(std::move(result), now));
    if (job.finish_reason()) break;
  }
  if (entry.samples) --job.sequence().num_unseen;
  totals_.num_generated_tokens += output.tokens.size();
  if (rounds_ && entry.is_decode) {
    // Drafts past an end token or a stop string do not count as accepted.
    const int num_accepted = static_cast<int>(std::min(results.size() - 1, output.tokens.size()));
    scheduler_.settle(job.sequence(), run.num_drafts, num_accepted);
    job.note_drafts(run.num_drafts, num_accepted);
    ++totals_.drafts.by_length.counts[run.num_drafts];
    ++totals_.drafts.by_accepted.counts[num_accepted];
  }
  if (const std::optional<FinishReason> reason = job.finish_reason()) {
    output.finish = job.finish(*reason, now);
    scheduler_.remove(job.sequence());
    jobs_.erase(found);
  }
}

// A step's time, with the host's work before it, is shared between prompts and generation by their rows.
void StepLoop::count_time(const QueuedStep& queued, Clock::time_point now) {
  const auto& [step, round] = queued;
  const double seconds = seconds_between(counted_until_.value_or(now), now);
  int num_prompt_rows = 0;
  for (size_t i = 0; i < step.entries.size(); ++i) {
    if (!step.entries[i].is_decode) num_prompt_rows += step.layout.runs[i].num_rows;
  }
  const double prompt_share = static_cast<double>(num_prompt_rows) / step.layout.num_rows();
  totals_.prompt_seconds += seconds * prompt_share;
  totals_.generation_seconds += seconds * (1 - prompt_share);
  ++totals_.num_steps;
  counted_until_ = now;
  if (rounds_ && !round.entries.empty()) rounds_->end(round, num_prompt_rows > 0 ? 0 : seconds);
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
  deliver();
}

void StepLoop::shut_down(FinishReason reason, const std::string& error) {
  {
    const std::lock_guard lock(mutex_);
    shutdown_ = Finish{.reason = reason, .detail = error};
  }
  deliver();
  take_news();
  const auto jobs = std::exchange(jobs_, {});
  for (const auto& [id, job] : jobs) scheduler_.remove(job->sequence());
  publish_stats();
  for (const auto& [id, job] : jobs) job->channel()->write({.finish = job->finish(reason, Clock::now(), error)});
}

}  // namespace outrider::engine
