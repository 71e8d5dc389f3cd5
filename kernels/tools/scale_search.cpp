// Rounding to a grid that just spans a group is seldom the best: a slightly wider or narrower one often happens to lie
// closer to the values. So several grids are tried, each is refitted to its codes by weighted least squares, and the
// best stays. The K types then try the whole-number factors around that fit.
#include "kernels/tools/scale_search.h"

#include <algorithm>
#include <cmath>

#include "kernels/reference/dequantize.h"

namespace outrider::kernels {
namespace {

// Each lane works on a group of its own, so no sum crosses lanes, and every machine writes the same file.
constexpr int kGroupLanes = 4;
using Lanes = float __attribute__((vector_size(kGroupLanes * sizeof(float))));

Lanes splat(float value) { return Lanes{} + value; }
Lanes least(Lanes a, Lanes b) { return a < b ? a : b; }
Lanes most(Lanes a, Lanes b) { return a > b ? a : b; }
Lanes magnitude(Lanes a) { return most(a, -a); }
Lanes inverse_or_zero(Lanes a) {
  const auto is_usable = magnitude(a) > 1e-30F;
  return is_usable ? 1 / (is_usable ? a : splat(1)) : Lanes{};
}

// The whole numbers that some bits hold.
struct WholeRange {
  WholeRange(int num_bits, bool is_signed)
      : lowest(is_signed ? -static_cast<float>(1 << (num_bits - 1)) : 0),
        highest(lowest + static_cast<float>((1 << num_bits) - 1)) {}

  [[nodiscard]] Lanes nearest(Lanes a) const {
    constexpr float kNoFraction = 0x1.8p23F;  // a sum this large has no bits below the point
    return (least(most(a, splat(lowest)), splat(highest)) + kNoFraction) - kNoFraction;
  }

  float lowest;
  float highest;
};

struct Levels {
  Lanes scale{};
  Lanes offset{};
};

// The best so far, lane by lane.
struct Contest {
  void offer(const Levels& other, Lanes other_error) {
    const auto wins = other_error < error;
    levels = {wins ? other.scale : levels.scale, wins ? other.offset : levels.offset};
    error = wins ? other_error : error;
  }

  Levels levels;
  Lanes error = splat(INFINITY);
};

class Groups {
 public:
  Groups(const RunValues& run, int first_group, const Grid& grid)
      : grid_(grid), codes_(grid.code_bits, grid.offsets == Offsets::kNone), first_group_(first_group) {
    Lanes squares{};
    for (int i = 0; i < grid.group_values; ++i) {
      for (int lane = 0; lane < kGroupLanes; ++lane) values_[i][lane] = run[place(lane, i)];
      squares += values_[i] * values_[i];
      smallest_ = least(smallest_, values_[i]);
      largest_ = most(largest_, values_[i]);
    }
    // Least squares alone would clip the largest weights, which matter most to the model.
    Lanes typical{};
    for (int lane = 0; lane < kGroupLanes; ++lane) {
      typical[lane] = std::sqrt(squares[lane] / static_cast<float>(grid.group_values));
    }
    const Lanes per_typical = inverse_or_zero(typical);
    for (int i = 0; i < grid.group_values; ++i) {
      weights_[i] = 1 + magnitude(values_[i]) * per_typical;
      total_weight_ += weights_[i];
      total_value_ += weights_[i] * values_[i];
    }
  }

  [[nodiscard]] Levels best_levels() const {
    Contest contest;
    if (grid_.offsets == Offsets::kNone) {
      try_signed_grids(contest);
    } else {
      try_shifted_grids(contest);
    }
    for (int round = 0; round < 2; ++round) try_grid(contest.levels, contest);
    return contest.levels;
  }

  [[nodiscard]] Lanes error(const Levels& levels) const {
    const Lanes per_scale = inverse_or_zero(levels.scale);
    Lanes sum{};
    for (int i = 0; i < grid_.group_values; ++i) {
      const Lanes shifted = values_[i] - levels.offset;
      const Lanes miss = shifted - levels.scale * codes_.nearest(shifted * per_scale);
      sum += weights_[i] * miss * miss;
    }
    return sum;
  }

  void write_codes(const Levels& levels, RunCodes& codes) const {
    const Lanes per_scale = inverse_or_zero(levels.scale);
    for (int i = 0; i < grid_.group_values; ++i) {
      const Lanes code = codes_.nearest((values_[i] - levels.offset) * per_scale) - codes_.lowest;
      for (int lane = 0; lane < kGroupLanes; ++lane) codes[place(lane, i)] = static_cast<uint8_t>(code[lane]);
    }
  }

  [[nodiscard]] float middle_code() const { return (codes_.lowest + codes_.highest) / 2; }

 private:
  [[nodiscard]] int place(int lane, int index) const { return (first_group_ + lane) * grid_.group_values + index; }

  // There is one code more below zero than above, so the scale's sign puts the extreme value there.
  void try_signed_grids(Contest& contest) const {
    constexpr int kNumTrials = 20;
    const Lanes extreme = -smallest_ > largest_ ? smallest_ : largest_;
    const float first = codes_.lowest - 0.8F;
    const float step = (1.4F - codes_.lowest / 12) / kNumTrials;
    for (int trial = 0; trial <= kNumTrials; ++trial) {
      try_grid({extreme / (first + step * static_cast<float>(trial))}, contest);
    }
  }

  // The grid is stretched about the values' lower end, their middle and their upper end.
  void try_shifted_grids(Contest& contest) const {
    const Lanes bottom = grid_.offsets == Offsets::kNegative ? least(smallest_, Lanes{}) : smallest_;
    const Lanes span = largest_ - bottom;
    for (const float stretch : {-1.0F, -0.7F, -0.45F, -0.2F, 0.05F, 0.3F, 0.55F, 0.8F}) {
      const Lanes scale = span / (codes_.highest + stretch);
      for (const float anchor : {0.0F, 0.5F, 1.0F}) try_grid({scale, bottom + scale * (stretch * anchor)}, contest);
    }
  }

  // Offers the levels that best fit the codes which `trial` gives.
  void try_grid(Levels trial, Contest& contest) const {
    const Lanes per_scale = inverse_or_zero(trial.scale);
    Lanes total_code{};
    Lanes total_square{};
    Lanes total_product{};
    for (int i = 0; i < grid_.group_values; ++i) {
      const Lanes code = codes_.nearest((values_[i] - trial.offset) * per_scale);
      const Lanes weighted = weights_[i] * code;
      total_code += weighted;
      total_square += weighted * code;
      total_product += weighted * values_[i];
    }
    Lanes offset{};
    if (grid_.offsets != Offsets::kNone) {
      const Lanes spread = total_weight_ * total_square - total_code * total_code;
      const Lanes fitted = (total_square * total_value_ - total_code * total_product) * inverse_or_zero(spread);
      offset = spread > 1e-4F * total_weight_ * total_square ? fitted : trial.offset;  // unless all codes are alike
      if (grid_.offsets == Offsets::kNegative) offset = least(offset, Lanes{});
    }
    const Lanes explained = total_product - offset * total_code;
    const Lanes scale = explained * inverse_or_zero(total_square);
    // The weighted error, less the part that is the same for every trial.
    contest.offer({scale, offset}, offset * (offset * total_weight_ - 2 * total_value_) - scale * explained);
  }

  Grid grid_;
  WholeRange codes_;
  int first_group_;
  std::array<Lanes, 32> values_;
  std::array<Lanes, 32> weights_;
  Lanes smallest_ = splat(INFINITY);
  Lanes largest_ = splat(-INFINITY);
  Lanes total_weight_{};
  Lanes total_value_{};
};

constexpr float kLargestF16 = 65504;

uint16_t saturated_f16(float value) { return float_to_f16(std::clamp(value, -kLargestF16, kLargestF16)); }

// Rounds away from zero, so that the largest factor still reaches the group that it was chosen for.
uint16_t covering_f16(float value) {
  const uint16_t bits = saturated_f16(value);
  return std::abs(f16_to_float(bits)) < std::min(std::abs(value), kLargestF16) ? bits + 1 : bits;
}

// Returns the factors in the place of the levels.
Levels choose_factors(const Groups& groups, const Levels& wanted, const Levels& units, const WholeRange& factors,
                      bool has_offsets) {
  Contest contest;
  const Levels per_unit{inverse_or_zero(units.scale), inverse_or_zero(units.offset)};
  const int offset_reach = has_offsets ? 1 : 0;
  for (const float scale_step : {0.0F, -1.0F, 1.0F}) {
    const Lanes scale_factor = factors.nearest(wanted.scale * per_unit.scale + scale_step);
    const Lanes scale = scale_factor * units.scale;
    const Lanes centred_offset = wanted.offset + (wanted.scale - scale) * groups.middle_code();
    for (int offset_step = -offset_reach; offset_step <= offset_reach; ++offset_step) {
      const Lanes offset_factor = factors.nearest(centred_offset * per_unit.offset + static_cast<float>(offset_step));
      contest.offer({scale_factor, offset_factor}, groups.error({scale, offset_factor * units.offset}));
    }
  }
  return contest.levels;
}

// Least squares draws values towards zero, by 4% with 2 bits. Unlike noise, that adds up from layer to layer, so the
// units are raised to undo it. With 4 bits or more it is not worth rounding them again.
void undo_shrinkage(const RunValues& values, const Grid& grid, FactoredRun& run) {
  const float scale_unit = f16_to_float(run.scale_unit);
  const float offset_unit = f16_to_float(run.offset_unit);
  const float lowest_code = WholeRange(grid.code_bits, grid.offsets == Offsets::kNone).lowest;
  double wanted = 0;
  double kept = 0;
  for (int i = 0; i < kRunValues; ++i) {
    const int group = i / grid.group_values;
    const double code = run.codes[i] + lowest_code;
    wanted += double{values[i]} * values[i];
    kept +=
        values[i] * (code * run.scale_factors[group] * scale_unit - double{offset_unit} * run.offset_factors[group]);
  }
  const float gain = kept > 0 ? static_cast<float>(std::clamp(wanted / kept, 1.0, 1.1)) : 1;
  run.scale_unit = saturated_f16(gain * scale_unit);
  run.offset_unit = saturated_f16(gain * offset_unit);
}

}  // namespace

PlainRun search_plain_run(const RunValues& values, const Grid& grid) {
  PlainRun run;
  for (int first = 0; first < kRunValues / grid.group_values; first += kGroupLanes) {
    const Groups groups(values, first, grid);
    Levels levels = groups.best_levels();
    for (int lane = 0; lane < kGroupLanes; ++lane) {
      run.scales[first + lane] = saturated_f16(levels.scale[lane]);
      run.offsets[first + lane] = saturated_f16(levels.offset[lane]);
      levels.scale[lane] = f16_to_float(run.scales[first + lane]);
      levels.offset[lane] = f16_to_float(run.offsets[first + lane]);
    }
    groups.write_codes(levels, run.codes);
  }
  return run;
}

FactoredRun search_factored_run(const RunValues& values, const Grid& grid, int factor_bits) {
  const int num_groups = kRunValues / grid.group_values;
  std::array<Levels, kMaxRunGroups / kGroupLanes> wanted;
  float extreme_scale = 0;
  float lowest_offset = 0;
  for (int first = 0; first < num_groups; first += kGroupLanes) {
    const Levels& levels = wanted[first / kGroupLanes] = Groups(values, first, grid).best_levels();
    for (int lane = 0; lane < kGroupLanes; ++lane) {
      if (std::abs(levels.scale[lane]) > std::abs(extreme_scale)) extreme_scale = levels.scale[lane];
      lowest_offset = std::min(lowest_offset, levels.offset[lane]);
    }
  }

  const bool has_offsets = grid.offsets != Offsets::kNone;
  const WholeRange factors(factor_bits, /*is_signed=*/!has_offsets);
  FactoredRun run{.scale_unit = covering_f16(extreme_scale / (has_offsets ? factors.highest : factors.lowest)),
                  .offset_unit = covering_f16(std::abs(lowest_offset) / factors.highest)};
  const Levels units{splat(f16_to_float(run.scale_unit)), splat(-f16_to_float(run.offset_unit))};
  for (int first = 0; first < num_groups; first += kGroupLanes) {
    const Groups groups(values, first, grid);
    const Levels chosen = choose_factors(groups, wanted[first / kGroupLanes], units, factors, has_offsets);
    groups.write_codes({chosen.scale * units.scale, chosen.offset * units.offset}, run.codes);
    for (int lane = 0; lane < kGroupLanes; ++lane) {
      run.scale_factors[first + lane] = static_cast<int>(chosen.scale[lane]);
      run.offset_factors[first + lane] = static_cast<int>(chosen.offset[lane]);
    }
  }
  if (grid.code_bits < 4) undo_shrinkage(values, grid, run);
  return run;
}

}  // namespace outrider::kernels
