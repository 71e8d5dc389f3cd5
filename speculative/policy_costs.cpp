#include "speculative/policy_costs.h"

#include <algorithm>
#include <bit>
#include <cmath>

namespace outrider::speculative {
namespace {

using Sample = engine::MeasuredCosts::Sample;
using Point = std::pair<int, double>;

constexpr double kLeastSeconds = 1e-7;
constexpr int kContextUnitTokens = 2048;
// A cell that goes unseen for this many steps is forgotten, so that one wrong figure cannot shut it out for good.
constexpr int kStaleSteps = 256;
constexpr double kPatience = 10;  // the worse it surprised, the more another try costs, and the longer it waits
// A cell's first times say how it differs from the others. Later changes are mostly drift.
constexpr int kNumFreshTimes = 8;
constexpr double kLevelGain = 0.1;
constexpr double kFactorGain = 0.02;

// Linear between the points, which rise in x from 1, and on along the last stretch.
double interpolate(const std::vector<Point>& points, int x) {
  if (points.size() == 1) return points.front().second * x;
  const auto right = std::ranges::lower_bound(points.begin() + 1, points.end() - 1, x, {}, &Point::first);
  const auto left = right - 1;
  const double slope = (right->second - left->second) / (right->first - left->first);
  if (x > right->first) return right->second + std::max(slope, 0.0) * (x - right->first);
  return left->second + slope * (x - left->first);
}

std::pair<int, int> load_class(Load load) {
  return {std::bit_width(static_cast<unsigned>(load.num_runs - 1)),
          std::bit_width(static_cast<uint64_t>(load.num_context_tokens / kContextUnitTokens))};
}

// From two steps with the same rows in different numbers of runs.
double seconds_per_run(const engine::MeasuredCosts& measured) {
  const Sample& plain = measured.plain_step;
  const auto packed = std::ranges::find(measured.steps, plain.count, &Sample::count);
  if (packed == measured.steps.end() || packed->num_runs >= plain.num_runs) return 0;
  return std::max(0.0, (plain.seconds - packed->seconds) / (plain.num_runs - packed->num_runs));
}

double median(std::array<double, 3> values) {
  std::ranges::sort(values);
  return values[1];
}

}  // namespace

CostModel::CostModel(const engine::MeasuredCosts& measured, int max_runs, int max_rows)
    : run_seconds_(seconds_per_run(measured)), rows_seconds_(max_rows + 1), draft_costs_(max_runs + 1) {
  std::vector<Point> steps;
  for (const Sample& step : measured.steps) {
    steps.emplace_back(step.count, std::max(step.seconds - run_seconds_ * step.num_runs, kLeastSeconds));
  }
  // More rows never cost less, so where they seem to, the smaller step's time was noise.
  for (size_t i = steps.size() - 1; i > 0; --i) steps[i - 1].second = std::min(steps[i - 1].second, steps[i].second);
  for (int rows = 1; rows <= max_rows; ++rows) rows_seconds_[rows] = interpolate(steps, rows);

  std::vector<Point> firsts;
  std::vector<Point> furthers;
  for (const auto& [shortest, longest] : measured.drafts) {
    firsts.emplace_back(shortest.num_runs, shortest.seconds);
    const double added = std::max(longest.seconds - shortest.seconds, 0.0);
    furthers.emplace_back(shortest.num_runs, added / std::max(longest.count - shortest.count, 1));
  }
  for (int runs = 1; runs <= max_runs && !firsts.empty(); ++runs) {
    // With only one run timed, the drafter is taken to grow with its rows as the target does.
    const double growth = rows_seconds_[runs] / rows_seconds_[1];
    draft_costs_[runs] = firsts.size() == 1 ? DraftCost{firsts[0].second * growth, furthers[0].second * growth}
                                            : DraftCost{interpolate(firsts, runs), interpolate(furthers, runs)};
  }
}

int CostModel::cell_index(int num_runs, DraftWork work) {
  if (work.longest == 0) return 0;
  const int power = std::bit_width(static_cast<unsigned>(num_runs + work.num_verified - 1));
  return std::clamp(power, 1, kNumCells - 1);
}

double CostModel::warm_up_seconds(int num_runs, DraftWork work) const {
  const DraftCost& draft = draft_costs_[work.num_drafting_runs];
  return rows_seconds_[num_runs + work.num_verified] + run_seconds_ * num_runs + draft.first_seconds +
         draft.further_seconds * std::max(work.longest - 1, 0);
}

CostModel::View CostModel::at(Load load) const {
  const auto found = corrections_.find(load_class(load));
  return {*this, found == corrections_.end() ? no_corrections_ : found->second, load.num_runs};
}

// The median of three drops a lone outlier, such as the step that records a graph.
void CostModel::observe(Load load, DraftWork work, double seconds) {
  Corrections& corrections = corrections_[load_class(load)];
  Cell& cell = corrections.cells[cell_index(load.num_runs, work)];
  if (corrections.is_stale(cell)) cell = {};
  cell.last_seen = ++corrections.num_seen;
  std::shift_left(cell.ratios.begin(), cell.ratios.end(), 1);
  cell.ratios.back() = seconds / warm_up_seconds(load.num_runs, work);
  cell.num_seen = std::min(cell.num_seen + 1, kStaleSteps);
  const int num_times = cell.num_seen + 1 - static_cast<int>(cell.ratios.size());
  if (num_times < 1) return;

  const double error = median(cell.ratios) / (corrections.level * cell.factor);
  if (!std::exchange(corrections.has_level, true)) {
    corrections.level = error;
    cell.num_seen += kNumFreshTimes;
  } else if (num_times <= kNumFreshTimes) {
    cell.factor *= std::pow(error, 1.0 / num_times);
  } else {
    corrections.level *= std::pow(error, kLevelGain);
    cell.factor *= std::pow(error, kFactorGain);
  }
}

bool CostModel::Corrections::is_stale(const Cell& cell) const {
  return static_cast<double>(num_seen - cell.last_seen) >
         kStaleSteps * (1 + kPatience * std::max(cell.factor - 1, 0.0));
}

bool CostModel::Corrections::is_known(const Cell& cell) const {
  return cell.num_seen >= std::ssize(cell.ratios) && !is_stale(cell);
}

// A size of round that has not been timed is taken to surprise as the next smaller did.
CostModel::View::View(const CostModel& model, const Corrections& corrections, int num_runs)
    : model_(model), corrections_(corrections), num_runs_(num_runs) {
  double factor = 1;
  for (int i = 0; i < kNumCells; ++i) {
    const Cell& cell = corrections.cells[i];
    if (corrections.is_known(cell)) factor = cell.factor;
    scales_[i] = corrections.level * factor;
    if (i == 0) factor = 1;
  }
}

double CostModel::View::seconds(DraftWork work) const {
  return model_.warm_up_seconds(num_runs_, work) * scales_[cell_index(num_runs_, work)];
}

double CostModel::View::sure_plain_share() const { return std::min(1 / scales_.front(), 1.0); }

bool CostModel::View::knows_plain_steps() const { return corrections_.is_known(corrections_.cells.front()); }

}  // namespace outrider::speculative
