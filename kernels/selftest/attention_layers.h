// Random attention layers, for the files of attention's cases.
#pragma once

#include "kernels/selftest/cases.h"
#include "kernels/selftest/sequence_ops.h"

namespace outrider::kernels::selftest {

// With FP16 operands, queries and softmax weights are rounded, and the exponential magnifies an error in a score.
inline constexpr Tolerance kAttentionTolerance = Tolerance{.fp32 = 1e-4, .fp16 = 6e-3}.unquantized();

struct AttentionLayer {
  AttentionShape shape;
  int num_pairs = 0;
  bool has_norms = false;
  bool adjacent_pairs = false;
  float rope_magnitude = 1;
  int window = 0;
  bool has_sinks = false;
  bool norms_values = false;
  bool scales_by_norm = false;  // as in Gemma: the score scale is 1, and the query norm's weights are small
};

// Gives a prepared rig its op, complete but for the rows that it reads and writes.
std::function<AttentionOp(Rig&, int num_pages)> layer_maker(Random& random, const AttentionLayer& layer);

// Fills the cache, and then runs steps of these sizes.
Script after_context(int num_cached, const std::vector<int>& row_counts);

// One layer's op with its buffers.
class LayerRig {
 public:
  LayerRig(Rig& rig, const AttentionOp& op)
      : rig_(rig),
        op_(op),
        input_(rig.activation_buffer(op.shape.input_width())),
        queries_(rig.activation_buffer(op.shape.query_width())),
        keys_values_(rig.activation_buffer(input_.width - queries_.width)),
        output_(rig.activation_buffer(op.shape.output_width())) {}

  AttentionOp cache_only(Random& random, int num_rows) {
    rig_.write(keys_values_, random.activations(num_rows, keys_values_.width));
    AttentionOp op = op_;
    op.keys_values = keys_values_.activations();
    return op;
  }

  AttentionOp attending(Random& random, int num_rows, bool is_split) {
    AttentionOp op = is_split ? cache_only(random, num_rows) : op_;
    const Buffer& input = is_split || op.reads_only ? queries_ : input_;
    rig_.write(input, random.activations(num_rows, input.width));
    rig_.poison(output_, num_rows);
    op.input = input.activations();
    op.output = output_.activations();
    return op;
  }

  Table read(int num_rows) { return rig_.read(output_, num_rows); }

 private:
  Rig& rig_;
  AttentionOp op_;
  Buffer input_;
  Buffer queries_;
  Buffer keys_values_;
  Buffer output_;
};

// Adds cases of one layer, as sequence_ops.h describes them.
class AttentionCases {
 public:
  explicit AttentionCases(std::vector<Case>& cases) : cases_(cases) {}

  void add(const std::string& name, Size size, const AttentionLayer& layer, const Script& script,
           Launch launch = Launch::kDirect) const;
  void add_invariance(const std::string& name, Size size, const AttentionLayer& layer, int num_cached) const;
  void add_rounds(const std::string& name, const AttentionLayer& layer, const Script& script) const;

 private:
  std::vector<Case>& cases_;
};

void add_ring_cases(std::vector<Case>& cases);
void add_cache_type_cases(std::vector<Case>& cases);

}  // namespace outrider::kernels::selftest
