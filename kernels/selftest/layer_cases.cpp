// Whole layers, op after op. A backend may run the ops of a small step together, and must then give the bits that the
// same ops give one by one, which the other cases compare with the reference.
#include <optional>

#include "kernels/selftest/cases.h"
#include "kernels/selftest/row_ops.h"

namespace outrider::kernels::selftest {
namespace {

using enum DType;

struct LayersCase {
  int width = 0;
  int num_layers = 0;
  DType type = kQ4_K;
  DType other_type = kQ6_K;
  std::optional<DeltaNetShape> delta_net;  // without it, a mixer is its two products alone
  int hidden_width = 0;                    // of a dense block
  std::optional<ExpertsShape> experts;
  Activation activation = Activation::kSilu;
  Branch branch;
  std::optional<DType> shared_type;  // of the shared expert's gate and up

  [[nodiscard]] int mixed_width() const { return delta_net ? delta_net->output_width() : width; }
  [[nodiscard]] int num_projected() const {
    return delta_net ? delta_net->conv_channels() + mixed_width() + 2 * delta_net->num_value_heads : width;
  }
  [[nodiscard]] MatrixSpec gate_up(int num_outputs, int num_experts = 1) const {
    return {{{type, num_outputs}, {type, num_outputs}}, width, num_experts, true, activation};
  }
};

// All layers use the same ones.
std::vector<RandomMatrix> make_matrices(Trial& trial, const LayersCase& c) {
  constexpr int kLastRows = 24;
  const int first_rows = c.num_projected() / 2 - 8;
  std::vector<MatrixSpec> specs{
      {{{c.other_type, first_rows}, {c.type, c.num_projected() - first_rows - kLastRows}, {kF32, kLastRows}}, c.width},
      {{{c.type, c.width}}, c.mixed_width()}};
  if (!c.experts) {
    specs.insert(specs.end(), {c.gate_up(c.hidden_width), {{{c.other_type, c.width}}, c.hidden_width}});
  } else {
    const auto [width, num_experts, num_used, expert_width, shared_width] = *c.experts;
    specs.insert(specs.end(), {c.gate_up(expert_width, num_experts),
                               {{{c.other_type, width}}, expert_width, num_experts},
                               {{{kF32, num_experts + (shared_width > 0 ? 1 : 0)}}, width}});
    if (shared_width > 0) {
      specs.push_back(c.gate_up(shared_width));
      for (MatrixPart& part : specs.back().parts) part.type = c.shared_type.value_or(c.type);
      specs.push_back({{{kQ8_0, width}}, shared_width});
    }
  }
  std::vector<RandomMatrix> matrices;
  for (const MatrixSpec& spec : specs) matrices.push_back(trial.matrix(spec));
  return matrices;
}

constexpr int kSequences = 3;

class Layers {
 public:
  Layers(Rig& rig, Random& random, const LayersCase& tested, const std::vector<RandomMatrix>& matrices)
      : rig_(rig), case_(tested) {
    const RandomBranch branch(random, tested.branch, tested.width);
    const int widest = std::max({padded_width(tested.num_projected()), tested.hidden_width, tested.width});
    rig.prepare({.max_rows = kInvariantRows,
                 .max_runs = 2 * kSequences,
                 .max_matrix_inputs = widest,
                 .delta_net = tested.delta_net,
                 .experts = tested.experts,
                 .norm_branch_width = branch.norm_branch_width()},
                Launch::kReplayed);
    for (const RandomMatrix& matrix : matrices) matrices_.push_back(&rig.load(matrix));
    matrices_.resize(7);
    stream_ = rig.stream_buffers(random.normals(tested.width, 1, 0.2F), /*has_tap=*/true);
    branch.set_up(rig, stream_.stream);
    projected_ = rig.activation_buffer(widest).activations();
    mixed_ = tested.delta_net ? rig.activation_buffer(tested.mixed_width()).activations() : projected_;
    for (int layer = 0; tested.delta_net && layer < tested.num_layers; ++layer)
      add_delta_net(random, *tested.delta_net);
  }

  // One token for each of the residual's rows, in the slots from `first_slot` on.
  std::vector<Output> step(const Table& residual, int position, int first_slot) {
    StepLayout layout = fresh_runs(std::vector(residual.num_rows, 1));
    for (Run& run : layout.runs) {
      run.slot += first_slot;
      run.first_position = position;
    }
    rig_.write(stream_.residual, residual);
    rig_.run_step(layout, [&] {
      rig_.backend().normalize(stream_into(-1), case_.width);
      for (int layer = 0; layer < case_.num_layers; ++layer) queue_layer(layer);
    });
    return read_stream(rig_, stream_, residual.num_rows);
  }

 private:
  void add_delta_net(Random& random, const DeltaNetShape& shape) {
    delta_nets_.push_back(
        {.shape = shape,
         .input = projected_,
         .conv_weight = rig_.constants(random.normals(shape.conv_channels() * shape.conv_taps, 0, 0.5F)),
         .decay_rate = rig_.constants(std::vector(shape.num_value_heads, -0.1F)),
         .decay_bias = rig_.constants(random.normals(shape.num_value_heads, -1, 0.5F)),
         .norm_weight = rig_.constants(random.normals(shape.head_size, 1, 0.2F)),
         .epsilon = kEpsilon,
         .states = rig_.pool(2 * kSequences, rig_.backend().delta_state_bytes(shape)),
         .output = mixed_});
  }

  // Only what enters layer 1 is tapped.
  [[nodiscard]] Stream stream_into(int layer) const {
    Stream stream = stream_.stream;
    if (layer != 1) stream.tap = {};
    return stream;
  }

  void queue_layer(int layer) {
    Backend& backend = rig_.backend();
    const Activations normed = stream_.normed.activations();
    backend.project(*matrices_[0], nullptr, normed, projected_);
    if (case_.delta_net) backend.delta_net(delta_nets_[layer]);
    backend.project_into_stream(*matrices_[1], nullptr, mixed_, stream_into(-1));
    if (case_.experts) {
      return backend.experts({*case_.experts, matrices_[4], matrices_[2], matrices_[3], matrices_[5], matrices_[6],
                              stream_into(layer + 1)});
    }
    backend.project(*matrices_[2], nullptr, normed, projected_);
    backend.project_into_stream(*matrices_[3], nullptr, projected_, stream_into(layer + 1));
  }

  Rig& rig_;
  const LayersCase& case_;
  std::vector<const Matrix*> matrices_;  // as make_matrices lists them, and then null
  StreamBuffers stream_;
  Activations projected_;
  Activations mixed_;
  std::vector<DeltaNetOp> delta_nets_;
};

void check_layers(Trial& trial, const LayersCase& tested) {
  constexpr int kPositions = 3;
  const std::vector<RandomMatrix> matrices = make_matrices(trial, tested);
  trial.for_each_subject([&](Rig& rig, Verdict& verdict) {
    Layers layers(rig, trial.random(), tested, matrices);
    for (int position = 0; position < kPositions; ++position) {
      const Table residual = trial.random().activations(kSequences, tested.width);
      const std::vector<Output> together = layers.step(residual, position, 0);
      for (int row = 0; row < kSequences; ++row) {
        const std::vector<Output> alone = layers.step(residual.slice(row, 1), position, kSequences + row);
        for (size_t i = 0; i < alone.size(); ++i) {
          const std::string label = alone[i].name + " of token " + std::to_string(position) + " alone and among others";
          const Table expected = together[i].table.slice(row, 1);
          verdict.expect_close(label, alone[i].table, expected, kProductTolerance.fp32);  // which no NaN is
          verdict.expect_same_bits(label, alone[i].table, expected);
        }
      }
    }
  });
}

}  // namespace

void add_layer_cases(std::vector<Case>& cases) {
  const auto add = [&](const std::string& name, Size size, const LayersCase& tested) {
    add_case(cases, "layers/" + name, size, check_layers, tested);
  };
  constexpr DeltaNetShape kDeltaNet{.num_key_heads = 1, .num_value_heads = 2, .head_size = 128, .conv_taps = 4};
  add("dense", Size::kSmall, {.width = 256, .num_layers = 6, .delta_net = kDeltaNet, .hidden_width = 512});
  add("experts", Size::kSmall,
      {.width = 256, .num_layers = 6, .delta_net = kDeltaNet, .experts = {{256, 9, 2, 256, 320}}});
  add("ragged-branches", Size::kSmall,
      {.width = 288,
       .num_layers = 3,
       .type = kQ8_0,
       .other_type = kQ5_1,
       .hidden_width = 608,
       .activation = Activation::kGelu,
       .branch = kNormedBranch});
  add("experts-branches", Size::kSmall,
      {.width = 288,
       .num_layers = 3,
       .type = kMXFP4,
       .other_type = kIQ4_NL,
       .experts = {{288, 40, 3, 96, 0}},
       .activation = Activation::kClampedSilu,
       .branch = kNormedBranch});
  add("large-shared-expert", Size::kLarge,
      {.width = 2048, .num_layers = 2, .experts = {{2048, 16, 8, 512, 512}}, .shared_type = kF16});
  add("27b", Size::kLarge,
      {.width = kDenseModel.width, .num_layers = 5, .delta_net = kDenseModel.delta_net, .hidden_width = 17408});
  add("35b-a3b", Size::kLarge,
      {.width = kExpertModel.width,
       .num_layers = 5,
       .delta_net = kExpertModel.delta_net,
       .experts = {{kExpertModel.width, 256, 8, 512, 512}}});
}

}  // namespace outrider::kernels::selftest
