#include "kernels/host/adapters.h"

#include <numeric>

#include "kernels/host/host_backend.h"
#include "kernels/reference/math.h"

namespace outrider::kernels {
namespace {

const float* rank_row(const void* values, const PartAdapters& part, int expert, int rank, int width) {
  return row_at(static_cast<const float*>(values), expert * part.num_groups * kGroupRanks + rank, padded_width(width));
}

float group_scale(const StepLayout& step, int row, const RankGroup& group) {
  size_t run = 0;
  for (; row >= step.runs[run].num_rows; ++run) row -= step.runs[run].num_rows;
  const size_t num_adapters = step.adapter_scales.size() / step.runs.size();
  return step.adapter_scales.at(run * num_adapters + group.adapter) * group.factor;
}

// The token's column of A stands in for a product.
void add_embedding_terms(const PartAdapters& part, const MatrixSpec& table, const StepLayout& step, int row,
                         float* values) {
  for (int rank = 0; rank < part.num_groups * kGroupRanks; ++rank) {
    const float scale = group_scale(step, row, part.groups[rank / kGroupRanks]);
    if (scale == 0) continue;
    const float reduced = scale * rank_row(part.a, part, 0, rank, table.num_outputs())[step.tokens[row]];
    reference::add_scaled(values, reduced, rank_row(part.b, part, 0, rank, table.num_inputs), table.num_inputs);
  }
}

}  // namespace

void AdapterTerms::add(size_t part, size_t index, int first_output, std::span<float> values) const {
  if (adapters == nullptr) return;
  const PartAdapters& own = adapters->parts[part];
  const float* reduced = ranks + index * adapters->num_ranks() + adapters->first_rank(part);
  for (int rank = 0; rank < own.num_groups * kGroupRanks; ++rank) {
    if (reduced[rank] == 0) continue;
    const float* weights = rank_row(own.b, own, expert, rank, spec->parts[part].num_outputs) + first_output;
    reference::add_scaled(values.data(), reduced[rank], weights, static_cast<int>(values.size()));
  }
}

float AdapterTerms::term(size_t index, int stored_row) const {
  if (adapters == nullptr) return 0;
  size_t part = 0;
  for (; stored_row >= spec->parts[part].num_outputs; ++part) stored_row -= spec->parts[part].num_outputs;
  float value = 0;
  add(part, index, stored_row, {&value, 1});
  return value;
}

AdapterWorkspace::AdapterWorkspace(const StepLimits& limits, std::byte* workspace) {
  const size_t row_bytes = sizeof(float) * limits.max_rows;
  const size_t ranks_bytes =
      aligned_bytes(row_bytes * limits.max_adapter_ranks * (limits.experts ? limits.experts->num_used + 1 : 1));
  // The stream is some matrix's input, and so no wider than either limit.
  num_bytes = ranks_bytes + aligned_bytes(row_bytes * std::min(limits.max_adapted_outputs, limits.max_matrix_inputs));
  if (workspace == nullptr) return;
  ranks = reinterpret_cast<float*>(workspace);
  branch = reinterpret_cast<float*>(workspace + ranks_bytes);
}

AdapterTerms HostBackend::reduce_rows(const Matrix& matrix, const MatrixAdapters* adapters, int expert,
                                      const AdaptedRows& rows, size_t first_row) {
  if (adapters == nullptr) return {};
  const AdapterTerms terms{&matrix.spec(), adapters, expert,
                           adapter_workspace_.ranks + first_row * limits_.max_adapter_ranks};
  const int width = matrix.spec().num_inputs;
  const int num_groups = adapters->num_ranks() / kGroupRanks;
  pool_.for_each(static_cast<int>(rows.input_rows.size()) * num_groups, [&](int task) {
    const int index = task / num_groups;
    int group = task % num_groups;
    const PartAdapters* part = adapters->parts.data();
    for (; group >= part->num_groups; ++part) group -= part->num_groups;
    const float scale = group_scale(step_, rows.step_rows[index], part->groups[group]);
    const float* input = row_at(rows.input, rows.input_rows[index], width);
    for (int i = 0; i < kGroupRanks; ++i) {
      const float* weights = rank_row(part->a, *part, expert, group * kGroupRanks + i, width);
      row_at(terms.ranks, task, kGroupRanks)[i] = scale == 0 ? 0 : scale * reference::dot(weights, input, width);
    }
  });
  return terms;
}

void HostBackend::project_adapted(const AdaptedProductOp& op) {
  using enum AdaptedProductOp::Kind;
  const MatrixSpec& spec = op.matrix->spec();
  float* branch = adapter_workspace_.branch;
  if (op.kind == kEmbed) {
    const int width = spec.num_inputs;
    pool_.for_each(step_.num_rows(), [&](int row) {
      read_matrix_row(*op.matrix, step_.tokens[row], std::span(row_at(branch, row, width), width));
      add_embedding_terms(op.adapters->parts[0], spec, step_, row, row_at(branch, row, width));
    });
    Stream afresh = op.stream;
    afresh.replaces = true;
    return add_to_stream(branch, afresh, width);
  }

  std::vector<int> rows = step_.output_rows;
  if (op.kind != kProjectLogits) {
    rows.resize(step_.num_rows());
    std::iota(rows.begin(), rows.end(), 0);
  }
  const int width = spec.num_outputs();
  float* output = op.kind == kProject ? floats(op.output) : op.kind == kProjectLogits ? op.logits : branch;
  multiply_adapted(op, rows, output, op.kind == kProject ? padded_width(width) : width);
  if (op.kind == kProjectIntoStream) add_to_stream(branch, op.stream, width);
}

}  // namespace outrider::kernels
