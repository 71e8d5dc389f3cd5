// The warm-up of rounds.
#include <algorithm>
#include <array>
#include <functional>

#include "engine/scheduler/job.h"
#include "engine/scheduler/rehearsal.h"

namespace outrider::engine {
namespace {

using Sample = MeasuredCosts::Sample;

// A GPU records a graph for each of these numbers of rows, and pads a step to the next. Its cost may jump past each.
constexpr std::array kRowBuckets{1, 2, 4, 8, 16, 32, 64, 96, 128, 192, 256};
// A synchronous backend's costs are smooth, and large, so a few small steps are enough to go by.
constexpr int kMaxSynchronousRows = 8;
constexpr double kSlowStepSeconds = 0.25;

// The least of two, since noise only adds.
double least_seconds(const std::function<void()>& work) {
  const auto once = [&] {
    const Clock::time_point start = Clock::now();
    work();
    return seconds_between(start, Clock::now());
  };
  const double first = once();
  return std::min(first, once());
}

class RoundTimer {
 public:
  RoundTimer(Stepper& stepper, Caches& caches, const kernels::StepLimits& limits, Drafter& drafter)
      : stepper_(stepper),
        caches_(caches),
        drafter_(drafter),
        vocab_size_(limits.vocab_size),
        is_asynchronous_(stepper.max_queued_steps() > 1),
        max_runs_(is_asynchronous_ ? limits.max_runs : 1),
        max_rows_(is_asynchronous_ ? limits.max_outputs : std::min(limits.max_outputs, kMaxSynchronousRows)),
        max_drafts_(std::clamp(limits.max_context_tokens - 2, 0, drafter.info().max_drafts)) {}

  MeasuredCosts measure() {
    MeasuredCosts costs;
    for (int runs = 1; runs < 2 * max_runs_; runs *= 2) {
      const int num_runs = std::min(runs, max_runs_);
      if (is_asynchronous_) record_steps(num_runs);
      if (drafter_.info().is_on_device && most_rows(num_runs) >= 2 * num_runs)
        costs.drafts.push_back(time_drafts(num_runs));
    }
    costs.steps = time_steps();
    const auto fits_plainly = [&](const Sample& step) { return step.count <= max_runs_; };
    const int num_runs = std::ranges::find_if(costs.steps.rbegin(), costs.steps.rend(), fits_plainly)->count;
    costs.plain_step = num_runs == 1 ? costs.steps.front() : time_step(num_runs, num_runs);
    return costs;
  }

 private:
  [[nodiscard]] int most_rows(int num_runs) const { return std::min(max_rows_, num_runs * (1 + max_drafts_)); }

  [[nodiscard]] Rehearsal rehearse(int num_runs, int num_rows) const {
    return {{.num_runs = num_runs, .first_position = 1, .num_drafts = num_rows - num_runs}, {}, vocab_size_, caches_};
  }

  void record_steps(int num_runs) const {
    for (const int bucket : kRowBuckets) {
      if (bucket > num_runs) rehearse(num_runs, std::min(bucket, most_rows(num_runs))).run(stepper_, 1);
      if (bucket >= most_rows(num_runs)) break;
    }
  }

  [[nodiscard]] Sample time_step(int num_runs, int num_rows) const {
    const Rehearsal rehearsal = rehearse(num_runs, num_rows);
    return {num_runs, num_rows, least_seconds([&] { rehearsal.run(stepper_, 1); })};
  }

  [[nodiscard]] std::vector<Sample> time_steps() const {
    std::vector<Sample> steps;
    for (const int bucket : kRowBuckets) {
      const int previous = steps.empty() ? 0 : steps.back().count;
      for (const int rows : {is_asynchronous_ ? previous + 1 : bucket, bucket}) {
        const int num_rows = std::min(rows, most_rows(max_runs_));
        if (!steps.empty() && num_rows <= steps.back().count) continue;
        steps.push_back(time_step((num_rows + max_drafts_) / (1 + max_drafts_), num_rows));
      }
      if (!is_asynchronous_ && steps.size() > 1 && steps.back().seconds > kSlowStepSeconds) break;
    }
    return steps;
  }

  [[nodiscard]] std::array<Sample, 2> time_drafts(int num_runs) const {
    const auto time = [&](int length) {
      const Rehearsal rehearsal = rehearse(num_runs, num_runs * (1 + length));
      return Sample{num_runs, length, least_seconds([&] {
                      rehearsal.draft(drafter_);
                      static_cast<void>(stepper_.backend().read_drafts(0));
                    })};
    };
    const int even_length = most_rows(num_runs) / num_runs - 1;
    if (!is_asynchronous_) return {time(1), time(std::min(even_length, 3))};
    // Each length of a one-pass drafter is a graph of its own; the other kind's longest draft runs all its passes.
    for (int length = drafter_.info().drafts_in_one_pass ? 1 : max_drafts_; length <= max_drafts_; ++length) {
      rehearse(num_runs, num_runs * (1 + length)).draft(drafter_);
    }
    static_cast<void>(stepper_.backend().read_drafts(0));
    return {time(1), time(even_length)};
  }

  Stepper& stepper_;
  Caches& caches_;
  Drafter& drafter_;
  int vocab_size_;
  bool is_asynchronous_;
  int max_runs_;
  int max_rows_;
  int max_drafts_;
};

}  // namespace

MeasuredCosts warm_up_rounds(Stepper& stepper, Caches& caches, const kernels::StepLimits& limits, Drafter& drafter) {
  return RoundTimer(stepper, caches, limits, drafter).measure();
}

}  // namespace outrider::engine
