// Gathers consecutive ops of a one-row step into one launch of the chain kernel.
//
// With one row, separate kernels spend more time starting and ending than reading weights. A chain keeps one block on
// each multiprocessor, whose weights stream on while values pass between its phases. It gives the very bits that the
// ops' own kernels give. It stays open, as the queue's deferred launch, until an op comes that cannot join it.
#pragma once

#include <span>
#include <vector>

#include "kernels/cuda/chain_params.h"
#include "kernels/cuda/launchers.h"

namespace outrider::kernels::cuda {

// Each try_add method returns false if the caller must launch the op's own kernels.
class Chain {
 public:
  explicit Chain(StepContext& step) : step_(step) {}

  // `params` are what the product kernel would get.
  [[nodiscard]] bool try_add_product(const MatrixSpec& spec, const ProductParams& params, KernelWork work);
  [[nodiscard]] bool try_add_norm(const Stream& stream, int width, const StreamAddend& addend);
  [[nodiscard]] bool try_add_delta_net(const DeltaNetOp& op, KernelWork work);
  // All of the op that follows the router's product.
  [[nodiscard]] bool try_add_experts(const ExpertsOp& op, const ExpertProduct& gate_up, const ExpertProduct& down);

  // For the op that is about to end the chain, if one is open.
  void prefetch_for_attention(const AttentionPrefetch& prefetch) { params_.attention = prefetch; }

 private:
  // What an open chain has taken of each of its limits.
  struct Use {
    int num_phases = 0;
    int num_segments = 0;
    int num_norms = 0;
    int num_deltas = 0;
    int mail_bytes = 0;
  };
  // What the last phase makes, and for a product what it read.
  struct Result {
    const void* address = nullptr;
    int num_values = 0;
    bool is_float = false;
    const void* input = nullptr;
  };

  [[nodiscard]] bool is_wanted() const;
  [[nodiscard]] bool is_open() const { return step_.queue->has_deferred(); }
  [[nodiscard]] bool has_room_for(Use more) const;
  [[nodiscard]] bool last_makes(const void* address, int num_values, bool is_float) const;
  [[nodiscard]] bool can_keep(const float* residual, int width) const;
  [[nodiscard]] ChainPhase& last() { return params_.phases[use_.num_phases - 1]; }

  void open();
  // Has the last phase post its result, and returns where.
  [[nodiscard]] int mail_last_result();
  // Only a buffer's last value is written, since nothing orders the writes of different blocks.
  void supersede(const void* buffer);
  void append(ChainPhase phase, std::span<const ChainSegment> segments, int work_bytes, Result result,
              const std::string& name, KernelWork work);
  // Returns its mail, or kNoMail if the router's product does not follow a delta-net layer.
  [[nodiscard]] int try_insert_guess();
  void launch();

  StepContext& step_;
  ChainParams params_;
  Use use_;
  Result result_;
  int work_bytes_ = 0;
  std::vector<KernelTime> profile_;  // an entry for each phase
};

}  // namespace outrider::kernels::cuda
