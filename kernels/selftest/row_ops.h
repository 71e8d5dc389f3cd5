// The check for ops that treat each row on its own.
#pragma once

#include "kernels/selftest/trial.h"

namespace outrider::kernels::selftest {

struct Output {
  std::string name;
  Table table;
};

// Runs one step whose row i is the case's sample number picks[i].
using RowOp = std::function<std::vector<Output>(const std::vector<int>& picks)>;

// The number of rows in each step, and how the steps are launched.
struct Schedule {
  std::vector<int> row_counts;
  Launch launch = Launch::kDirect;

  [[nodiscard]] int max_rows() const;
};

Schedule few_sizes();       // decode sizes and one short prefill
Schedule every_size();      // on both sides of each size at which a backend may change kernels
Schedule model_sizes();     // one user, a busy server, and prefill
Schedule replayed_sizes();  // up and down, so that recordings are reused for other row counts

// The reference computes each of `num_samples` distinct rows once. A subject's steps draw their rows from these, so all
// of a large step is checked at little cost. Then rows among 16 are compared with the same rows in smaller steps.
void check_row_op(Trial& trial, int num_samples, const Schedule& schedule, const Tolerance& tolerance,
                  const std::function<RowOp(Rig&)>& set_up);

// Which of a stream's ways to change what an op brings are in use.
struct Branch {
  float gain = 1;
  bool has_norm = false;
  bool has_scale = false;
};

inline constexpr Branch kNormedBranch{.has_norm = true, .has_scale = true};

class RandomBranch {
 public:
  RandomBranch(Random& random, Branch branch, int width);

  // For StepLimits.
  [[nodiscard]] int norm_branch_width() const { return width_; }
  void set_up(Rig& rig, Stream& stream) const;

 private:
  float gain_;
  std::vector<float> norm_weight_;
  std::vector<float> scale_;
  int width_;
};

std::vector<Output> read_stream(Rig& rig, const StreamBuffers& buffers, int num_rows);

// The tolerance for products with this matrix.
Tolerance product_tolerance(const MatrixSpec& spec);

inline constexpr int kNumSamples = 23;

}  // namespace outrider::kernels::selftest
