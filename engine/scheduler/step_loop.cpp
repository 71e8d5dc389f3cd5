#include "engine/scheduler/step_loop.h"

#include <algorithm>
#include <utility>

#include "engine/concat.h"

namespace outrider::engine {
namespace {

constexpr std::chrono::milliseconds kMemoryRetryTime{100};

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

// The first choice of an entry, and those of the rows whose drafts were accepted.
std::span<kernels::SampleResult> standing(std::span<kernels::SampleResult> all, const StepEntry& entry) {
  const std::span results = all.subspan(entry.first_sample + entry.num_scored, entry.num_chosen);
  const auto count =
      static_cast<size_t>(std::ranges::find(results, false, &kernels::SampleResult::stands) - results.begin());
  if (count == 0 && !results.empty()) throw kernels::BackendError("the device rejected a token that was no draft");
  return results.first(count);
}

// `tokens` are the run's drafts as the step names them.
std::vector<TokenId> real_drafts(std::span<const TokenId> tokens, int slot, kernels::Backend& backend) {
  std::vector<TokenId> drafts(tokens.begin(), tokens.end());
  if (drafts.empty() || drafts.front() >= 0) return drafts;
  const std::array<kernels::Draft, kernels::kMaxDrafts> chosen = backend.read_drafts(slot);
  for (size_t i = 0; i < drafts.size(); ++i) drafts[i] = chosen[i].token;
  return drafts;
}

}  // namespace

StepLoop::StepLoop(Stepper& stepper, Caches& caches, StepBudget budget, const JobContext& context, Drafter* drafter,
                   Drafting drafting)
    : stepper_(stepper),
      scheduler_(budget, caches),
      context_(context),
      mailbox_(caches.slots.capacity(), context.max_queued, context.context_tokens),
      slots_(caches.slots.capacity(), context.context_tokens) {
  if (drafter != nullptr && drafting.policy)
    rounds_.emplace(*drafter, std::move(drafting), stepper.backend(), scheduler_);
  scheduler_.grow_ahead();
}

std::unique_ptr<Generation> StepLoop::submit(Request request, std::function<void()> on_output) {
  const auto channel = std::make_shared<Channel>(doorbell_, std::move(on_output));
  mailbox_.post(std::make_unique<Job>(std::move(request), context_, channel));
  doorbell_->ring();
  return make_generation(channel);
}

void StepLoop::set_memory_shortage(bool is_short) {
  is_short_of_memory_ = is_short;
  doorbell_->ring();
}

void StepLoop::post(std::function<void()> errand) {
  errands_.post(std::move(errand));
  doorbell_->ring();
}

bool StepLoop::advance() {
  if (!counted_until_) counted_until_ = Clock::now();
  if (!jobs_.empty()) mailbox_.note_work();
  do {
    if (doorbell_->answer()) {
      scheduler_.set_memory_shortage(is_short_of_memory_);
      take_news();
    }
    if (scheduler_.has_memory_to_give_back()) give_memory_back();
  } while (launch_step() && std::ssize(queued_) < stepper_.max_queued_steps());
  if (queued_.empty()) {
    rest();
    deliver();
    if (scheduler_.was_denied_memory()) doorbell_->ring_after(kMemoryRetryTime);
    return false;
  }
  deliver();
  scheduler_.grow_ahead();
  // After a round the device is idle, so it gets its next step before the readers are woken.
  const bool is_device_waiting = stepper_.max_queued_steps() > 1 && queued_.front().round.has_drafts();
  collect_step();
  if (!is_device_waiting) deliver();
  return true;
}

void StepLoop::take_news() {
  const std::vector<std::function<void()>> errands = errands_.take();
  for (std::unique_ptr<Job>& job : mailbox_.take_arrivals()) {
    job->sequence().id = next_id_;
    scheduler_.add(job->sequence());
    slots_.note_arrival(*job);
    jobs_.emplace(next_id_++, std::move(job));
  }
  for (auto next = jobs_.begin(); next != jobs_.end();) {
    Job& job = *next->second;
    job.sequence().is_paused = job.channel()->is_full();
    const bool is_stopped = job.channel()->is_stopped();
    if (is_stopped) {
      deliveries_.push_back(
          {job.channel(), next->first, {.finish = job.finish(FinishReason::kStopString, Clock::now())}});
      ++num_finished_;
    }
    const bool is_over = is_stopped || job.channel()->is_closed();
    if (is_over) retire(job);
    next = is_over ? jobs_.erase(next) : std::next(next);
  }
  if (!errands.empty()) mailbox_.note_work();
  for (const std::function<void()>& errand : errands) errand();
}

void StepLoop::retire(Job& job) {
  slots_.note_end(job);
  scheduler_.remove(job.sequence());
}

// A slot can move only once the host has seen its last token.
void StepLoop::give_memory_back() {
  while (!queued_.empty()) collect_step();
  scheduler_.give_memory_back();
}

bool StepLoop::launch_step() {
  if (rounds_ && !queued_.empty() && (queued_.back().round.has_drafts() || rounds_->is_due())) return false;
  const Clock::time_point now = Clock::now();
  const std::vector<Sequence*> decoding = scheduler_.begin_step();
  Round round = rounds_ ? rounds_->begin(decoding, /*may_draft=*/queued_.empty()) : Round{};
  Step step = scheduler_.end_step(decoding);
  if (step.entries.empty()) return false;
  for (const StepEntry& entry : step.entries) {
    if (entry.is_decode) continue;
    Job& job = *find_job(entry);
    job.note_launch(now);
    slots_.note_launch(job);
  }
  publish_stats();
  stepper_.begin(step.layout);
  add_masks(step);
  stepper_.sample(step.samples);
  if (context_.pooler != nullptr) pool_rows(step);
  scheduler_.note_launch(step);
  queued_.push_back({std::move(step), std::move(round)});
  return true;
}

// The step's pass is queued, so the device has work while the host waits for the last tokens and follows them.
void StepLoop::add_masks(Step& step) {
  std::vector<MaskTask> tasks;
  std::span<const TokenId> rest = step.layout.tokens;
  for (size_t i = 0; i < step.entries.size(); ++i) {
    const StepEntry& entry = step.entries[i];
    const kernels::Run& run = step.layout.runs[i];
    const std::span<const TokenId> drafts = rest.first(run.num_rows).last(run.num_drafts);
    rest = rest.subspan(run.num_rows);
    TokenFilter* filter = find_job(entry)->filter();
    if (filter == nullptr || entry.num_chosen == 0) continue;
    if (entry.follows_unseen_token) fetch_results(queued_.front());
    tasks.push_back({filter, std::span(step.samples).subspan(entry.first_sample + entry.num_scored, entry.num_chosen),
                     real_drafts(drafts, run.slot, stepper_.backend())});
  }
  mask_workers_.run(tasks);
}

// The next pass overwrites the hidden rows, so they are read before it is queued.
void StepLoop::pool_rows(const Step& step) {
  context_.pooler->begin_step(step.layout.num_rows());
  int first_row = 0;
  for (size_t i = 0; i < step.entries.size(); first_row += step.layout.runs[i++].num_rows) {
    if (!step.entries[i].is_decode) find_job(step.entries[i])->pool(*context_.pooler, step.layout.runs[i], first_row);
  }
}

// Of all that follows from the oldest step, only its constraints move on here, so this may come in the middle of
// another.
void StepLoop::fetch_results(QueuedStep& queued) {
  if (queued.results) return;
  std::vector<kernels::SampleResult>& results = queued.results.emplace(stepper_.collect());
  check_results(results, queued.step.samples.size(), context_.tokenizer.vocab_size());
  for (const StepEntry& entry : queued.step.entries) {
    Job* job = find_job(entry);
    if (job == nullptr || job->filter() == nullptr) continue;
    for (const kernels::SampleResult& result : standing(results, entry)) job->filter()->advance(result.chosen.token);
    job->sequence().is_steered = job->filter()->has_steered();
  }
}

void StepLoop::collect_step() {
  QueuedStep& queued = queued_.front();
  fetch_results(queued);
  const Clock::time_point now = Clock::now();
  const std::span<kernels::SampleResult> results = *queued.results;
  for (size_t i = 0; i < queued.step.entries.size(); ++i) {
    const StepEntry& entry = queued.step.entries[i];
    const kernels::Run& run = queued.step.layout.runs[i];
    const std::span<kernels::SampleResult> choices = standing(results, entry);
    if (run.num_drafts > 0) queued.round.entries[i].num_accepted = static_cast<int>(choices.size()) - 1;
    apply(entry, run, results.subspan(entry.first_sample, entry.num_scored), choices, now);
  }
  count_step(queued, now);
  queued_.pop_front();
}

Job* StepLoop::find_job(const StepEntry& entry) const {
  const auto found = jobs_.find(entry.sequence_id);
  return found == jobs_.end() ? nullptr : found->second.get();
}

void StepLoop::apply(const StepEntry& entry, const kernels::Run& run, std::span<kernels::SampleResult> scores,
                     std::span<kernels::SampleResult> choices, Clock::time_point now) {
  Job* job = find_job(entry);
  if (job == nullptr) return;
  Sequence& sequence = job->sequence();
  totals_.num_prompt_tokens += job->note_computed(run.first_position + run.num_rows);
  if (scores.empty() && choices.empty() && !entry.is_last) return;

  Output& output = deliveries_.emplace_back(Delivery{job->channel(), entry.sequence_id}).output;
  for (kernels::SampleResult& score : scores) {
    output.prompt_tokens.push_back({score.chosen.token, {}, score.chosen.logprob, std::move(score.top)});
  }
  if (choices.empty() && !entry.is_last) return;
  for (kernels::SampleResult& choice : choices) {
    if (job->finish_reason()) break;
    output.tokens.push_back(job->accept(std::move(choice), now));
  }
  if (!choices.empty()) --sequence.num_unseen;
  totals_.num_generated_tokens += output.tokens.size();
  totals_.longest_sequence_tokens = std::max(totals_.longest_sequence_tokens, static_cast<int>(sequence.tokens.size()));
  if (rounds_ && entry.is_decode) {
    // Drafts past an end token or a stop string do not count as accepted.
    const int num_accepted = static_cast<int>(std::min(choices.size() - 1, output.tokens.size()));
    scheduler_.settle(sequence, run.num_drafts, num_accepted);
    job->note_drafts(run.num_drafts, num_accepted);
    ++totals_.drafts.by_length.counts[run.num_drafts];
    ++totals_.drafts.by_accepted.counts[num_accepted];
  }
  const std::optional<FinishReason> reason = job->finish_reason();
  if (reason == FinishReason::kContextFull && job->can_shift()) {
    scheduler_.remove(sequence);
    job->shift();
    scheduler_.add(sequence);
  } else if (reason) {
    retire(*job);
    output.finish = job->finish(*reason, now);
    output.embedding = job->take_embedding();
    jobs_.erase(entry.sequence_id);
    ++num_finished_;
  }
}

// A step's time, with the host's work before it, is shared between prompts and generation by their rows.
void StepLoop::count_step(const QueuedStep& queued, Clock::time_point now) {
  const Step& step = queued.step;
  const double seconds = seconds_between(counted_until_.value_or(now), now);
  int num_prompt_rows = 0;
  for (size_t i = 0; i < step.entries.size(); ++i) {
    if (!step.entries[i].is_decode) num_prompt_rows += step.layout.runs[i].num_rows;
  }
  const double prompt_share = static_cast<double>(num_prompt_rows) / step.layout.num_rows();
  totals_.prompt_seconds += seconds * prompt_share;
  totals_.generation_seconds += seconds * (1 - prompt_share);
  ++totals_.num_steps;
  totals_.num_step_runs += step.entries.size();
  counted_until_ = now;
  mailbox_.note_progress(!jobs_.empty());
  if (rounds_ && !queued.round.entries.empty()) rounds_->end(queued.round, num_prompt_rows > 0 ? 0 : seconds);
}

// Jobs that are left wait for their readers or for memory, which is no stall.
void StepLoop::rest() {
  counted_until_.reset();
  mailbox_.note_progress(/*has_more_work=*/false);
  publish_stats();
}

void StepLoop::deliver() {
  if (deliveries_.empty()) return;
  // First the counters, so that whoever has a reply finds it counted, and after the last one finds the engine idle.
  if (jobs_.empty()) mailbox_.note_progress(/*has_more_work=*/false);
  publish_stats();
  for (Delivery& delivery : deliveries_) {
    delivery.channel->write(std::move(delivery.output));
    const auto found = jobs_.find(delivery.sequence_id);
    if (found != jobs_.end()) found->second->sequence().is_paused = delivery.channel->is_full();
  }
  deliveries_.clear();
}

void StepLoop::publish_stats() {
  scheduler_.report(totals_);
  // A sequence whose last step is queued may have left the scheduler, but still runs.
  totals_.num_running = static_cast<int>(jobs_.size()) - totals_.num_queued;
  slots_.publish();
  mailbox_.publish(totals_, num_finished_, scheduler_.num_waiting_tokens());
}

void StepLoop::drain() {
  while (!queued_.empty()) collect_step();
  deliver();
}

void StepLoop::shut_down(FinishReason reason, const std::string& error) {
  mailbox_.close({.reason = reason, .detail = error});
  errands_.close();
  scheduler_.stop_caching();  // the device may have failed
  take_news();
  deliver();
  const auto jobs = std::exchange(jobs_, {});
  for (const auto& [id, job] : jobs) retire(*job);
  rest();
  for (const auto& [id, job] : jobs) job->channel()->write({.finish = job->finish(reason, Clock::now(), error)});
}

}  // namespace outrider::engine
