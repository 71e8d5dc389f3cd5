// How long a round takes: the warm-up's times, corrected by those of real rounds at a like load and context.
#pragma once

#include <array>
#include <cstdint>
#include <map>
#include <utility>
#include <vector>

#include "engine/draft_policy.h"

namespace outrider::speculative {

// The sequences that decode in a step.
struct Load {
  int num_runs = 0;
  int64_t num_context_tokens = 0;
};

// What drafting adds to a plain step.
struct DraftWork {
  int num_verified = 0;  // rows
  int num_drafting_runs = 0;
  int longest = 0;  // of the drafts proposed
};

class CostModel {
  // Plain steps, and then rounds by the power of two that holds their rows.
  static constexpr int kNumCells = 10;

  struct Cell {
    double factor = 1;
    std::array<double, 3> ratios{};  // the newest times over the warm-up's
    int num_seen = 0;
    int64_t last_seen = 0;
  };
  // Real time = the warm-up's * level * the cell's factor. Drift goes to the level, so it moves all cells alike.
  struct Corrections {
    double level = 1;
    bool has_level = false;
    int64_t num_seen = 0;
    std::array<Cell, kNumCells> cells;

    [[nodiscard]] bool is_stale(const Cell& cell) const;
    [[nodiscard]] bool is_known(const Cell& cell) const;
  };

 public:
  // The costs at one load. It is valid until the next `observe`.
  class View {
   public:
    [[nodiscard]] double seconds(DraftWork work) const;
    // How much of the predicted cost of a plain step the warm-up saw. The rest may have been the drafts' own.
    [[nodiscard]] double sure_plain_share() const;
    // Whether plain steps have been timed lately.
    [[nodiscard]] bool knows_plain_steps() const;

   private:
    friend CostModel;
    View(const CostModel& model, const Corrections& corrections, int num_runs);

    const CostModel& model_;
    const Corrections& corrections_;
    int num_runs_;
    std::array<double, kNumCells> scales_{};
  };

  CostModel(const engine::MeasuredCosts& measured, int max_runs, int max_rows);

  [[nodiscard]] View at(Load load) const;
  void observe(Load load, DraftWork work, double seconds);

 private:
  struct DraftCost {
    double first_seconds = 0;
    double further_seconds = 0;  // for each draft after the first
  };

  [[nodiscard]] static int cell_index(int num_runs, DraftWork work);
  [[nodiscard]] double warm_up_seconds(int num_runs, DraftWork work) const;

  double run_seconds_ = 0;
  std::vector<double> rows_seconds_;    // by rows, without the runs' share
  std::vector<DraftCost> draft_costs_;  // by runs
  std::map<std::pair<int, int>, Corrections> corrections_;
  Corrections no_corrections_;
};

}  // namespace outrider::speculative
