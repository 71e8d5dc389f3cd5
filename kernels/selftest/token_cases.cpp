// Cases for the two ends of a step: embed, project_logits, and the sampled token's way from one step to the next.
#include <algorithm>

#include "kernels/selftest/cases.h"
#include "kernels/selftest/row_ops.h"

namespace outrider::kernels::selftest {
namespace {

using enum DType;

struct VocabularyCase {
  DType type;
  int vocab_size;
  int width;
  Schedule schedule;
  bool has_bias = false;
  bool has_tap = false;
  float gain = 1;  // of the embedding
  float cap = 0;   // of the logits; 0 for none

  [[nodiscard]] MatrixSpec spec() const { return {{{type, vocab_size}}, width}; }
};

void check_embed(Trial& trial, const VocabularyCase& tested) {
  const RandomMatrix weights = trial.matrix(tested.spec());
  const std::vector<float> norm_weight = trial.random().normals(tested.width, 1, 0.2F);
  std::vector<TokenId> tokens{0, tested.vocab_size - 1};
  while (tokens.size() < kNumSamples) tokens.push_back(trial.random().below(tested.vocab_size));
  check_row_op(trial, kNumSamples, tested.schedule, kProductTolerance.unquantized(), [&](Rig& rig) -> RowOp {
    rig.prepare({.max_rows = tested.schedule.max_rows(),
                 .max_matrix_inputs = tested.width,
                 .vocab_size = tested.vocab_size,
                 .norm_branch_width = tested.gain != 1 ? tested.width : 0},
                tested.schedule.launch);
    const Matrix* table = &rig.load(weights);
    StreamBuffers buffers = rig.stream_buffers(norm_weight, tested.has_tap);
    buffers.stream.gain = tested.gain;
    return [=, &rig](const std::vector<int>& picks) {
      const auto num_rows = static_cast<int>(picks.size());
      StepLayout layout = fresh_runs({num_rows});
      std::ranges::transform(picks, layout.tokens.begin(), [&](int pick) { return tokens[pick]; });
      rig.poison(buffers.residual, num_rows);
      rig.poison(buffers.normed, num_rows);
      rig.run_step(layout, [&] { rig.backend().embed(*table, buffers.stream); });
      return read_stream(rig, buffers, num_rows);
    };
  });
}

// Sequences whose last rows need logits. They have 1, 2 or 3 rows, except where that would leave the invariant sizes.
StepLayout layout_with_outputs(int num_outputs) {
  const bool has_room = num_outputs <= kInvariantRows / 2 || num_outputs > kInvariantRows;
  std::vector<int> lengths(num_outputs, 1);
  for (int i = 0; has_room && i < num_outputs; ++i) lengths[i] += (i + 2) % 3;
  StepLayout layout = fresh_runs(lengths);
  int num_rows = 0;
  for (const int length : lengths) layout.output_rows.push_back((num_rows += length) - 1);
  return layout;
}

std::vector<SampleRequest> greedy_requests(const StepLayout& layout) {
  std::vector<SampleRequest> requests;
  requests.reserve(layout.runs.size());
  for (const Run& run : layout.runs) requests.push_back({.settings = {.slot = run.slot}});
  return requests;
}

void check_logits(Trial& trial, const VocabularyCase& tested) {
  constexpr int kSamples = 7;  // few, since the reference takes long over a real vocabulary
  const RandomMatrix weights = trial.matrix(tested.spec());
  const Table inputs = trial.random().activations(kSamples + 1, tested.width);  // the last is for rows without logits
  const std::vector<float> biases = trial.random().normals(tested.has_bias ? tested.vocab_size : 0, 0, 0.5F);
  const int max_outputs = tested.schedule.max_rows();
  check_row_op(trial, kSamples, tested.schedule, product_tolerance(tested.spec()), [&](Rig& rig) -> RowOp {
    rig.prepare({.max_rows = 3 * max_outputs,
                 .max_runs = max_outputs,
                 .max_outputs = max_outputs,
                 .max_matrix_inputs = tested.width,
                 .vocab_size = tested.vocab_size},
                tested.schedule.launch);
    const Matrix* head = &rig.load(weights);
    const float* bias = rig.constants(biases);
    const Buffer input = rig.activation_buffer(tested.width);
    const Buffer logits = rig.logits_buffer();
    return [=, &rig, &inputs](const std::vector<int>& picks) -> std::vector<Output> {
      const auto num_outputs = static_cast<int>(picks.size());
      const StepLayout layout = layout_with_outputs(num_outputs);
      std::vector<int> rows(layout.num_rows(), kSamples);
      for (int i = 0; i < num_outputs; ++i) rows[layout.output_rows[i]] = picks[i];
      rig.write(input, inputs.pick(rows));
      rig.poison(logits, num_outputs);
      rig.start_step(layout, [&] {
        rig.backend().project_logits(*head, bias, input.activations(), logits.floats());
        if (tested.cap > 0) rig.backend().cap_logits(logits.floats(), tested.vocab_size, tested.cap);
      });
      Table result = rig.read(logits, num_outputs);
      rig.backend().sample(logits.floats(), greedy_requests(layout));
      std::ignore = rig.backend().collect();
      return {{"logits", std::move(result)}};
    };
  });
}

// Queues a step that embeds kLastSampled before collecting the step that sampled it. A bias dictates each choice.
void check_last_sampled(Trial& trial, const Launch& launch) {
  constexpr int kVocabSize = 1000;
  constexpr int kWidth = 256;
  constexpr int kSlots = 5;
  const RandomMatrix weights = trial.matrix({{{kQ4_K, kVocabSize}}, kWidth});
  const std::vector<float> norm_weight = trial.random().normals(kWidth, 1, 0.2F);
  const std::vector<int> choices = trial.random().permutation(kVocabSize);

  const auto run = [&](Rig& rig) {
    rig.prepare({.max_rows = 16, .max_runs = kSlots, .max_outputs = kSlots, .vocab_size = kVocabSize}, launch);
    const Matrix& table = rig.load(weights);
    const StreamBuffers buffers = rig.stream_buffers(norm_weight);
    const Buffer logits = rig.logits_buffer();
    int num_chosen = 0;
    const auto queue = [&](const std::vector<int>& slots, TokenId token) {
      StepLayout layout = fresh_runs(std::vector(slots.size(), 1));
      layout.output_rows = counting(0, layout.num_rows());
      std::ranges::fill(layout.tokens, token);
      for (size_t i = 0; i < slots.size(); ++i) layout.runs[i].slot = slots[i];
      std::vector<SampleRequest> requests = greedy_requests(layout);
      for (SampleRequest& request : requests) request.adjustments = {{.token = choices[num_chosen++], .bias = 1000}};
      rig.start_step(layout, [&] {
        rig.backend().embed(table, buffers.stream);
        rig.backend().project_logits(table, nullptr, buffers.normed.activations(), logits.floats());
      });
      rig.backend().sample(logits.floats(), requests);
    };
    queue({0, 1, 2, 3, 4}, 7);
    queue({3, 1}, kLastSampled);
    Table residuals = rig.read(buffers.residual, 2);
    std::ignore = rig.backend().collect();
    queue({4, 3, 0, 1, 2}, kLastSampled);  // some slots sat the second step out
    std::ignore = rig.backend().collect();
    std::ignore = rig.backend().collect();
    residuals.append(rig.read(buffers.residual, kSlots));
    return residuals;
  };
  Rig reference(trial.reference());
  const Table expected = run(reference);
  trial.for_each_subject([&](Rig& rig, Verdict& verdict) {
    verdict.expect_close("residual", run(rig), expected, kProductTolerance.unquantized().limit(rig.backend()));
  });
}

}  // namespace

void add_token_cases(std::vector<Case>& cases) {
  add_case(
      cases, "embed/gain", Size::kSmall, check_embed,
      {.type = kQ6_K, .vocab_size = 203, .width = 768, .schedule = replayed_sizes(), .has_tap = true, .gain = 27.7F});
  add_case(cases, "logits/capped", Size::kSmall, check_logits,
           {.type = kF16, .vocab_size = 9001, .width = 96, .schedule = replayed_sizes(), .cap = 1.5F});
  for (const DTypeInfo& info : kDTypes) {
    const int width = info.block_values == 256 ? 512 : 576;
    add_case(cases, "embed/" + type_name(info.type), Size::kSmall, check_embed, {info.type, 333, width, {{1, 70}}});
    add_case(cases, "logits/" + type_name(info.type), Size::kSmall, check_logits,
             {info.type, 333, width, {{1, 3, 17}}, info.block_values == 1});
  }
  add_case(cases, "embed/replayed", Size::kSmall, check_embed, {kQ4_K, 1000, 256, replayed_sizes()});
  add_case(cases, "embed/tap", Size::kSmall, check_embed, {kQ4_K, 1000, 256, few_sizes(), false, true});
  add_case(cases, "embed/last-sampled", Size::kSmall, check_last_sampled, Launch::kDirect);
  add_case(cases, "embed/last-sampled-replayed", Size::kSmall, check_last_sampled, Launch::kReplayed);
  add_case(cases, "logits/replayed", Size::kSmall, check_logits, {kQ6_K, 257, 256, replayed_sizes()});
  add_case(cases, "logits/odd-vocabulary", Size::kLarge, check_logits,
           {kQ8_0, 32'003, 576, {{1, 8, 9, 33, 70, 129}}, true});
  for (const ModelShape& model : kModels) {
    const std::string name = model.name;
    add_case(cases, "embed/" + name, Size::kLarge, check_embed, {kQ4_K, kModelVocabSize, model.width, {{1, 32, 512}}});
    add_case(cases, "logits/" + name, Size::kLarge, check_logits, {kQ6_K, kModelVocabSize, model.width, {{1, 32}}});
  }
}

}  // namespace outrider::kernels::selftest
