// The ops for drafters. Their time goes to products and sampling, which each backend does in its own way.
#include <algorithm>

#include "kernels/host/host_backend.h"
#include "kernels/reference/math.h"

namespace outrider::kernels {
namespace {

float* remembered_row(const HiddenRows& hidden, int slot, int position) {
  return row_at(pool_item<float>(hidden.memory, slot), position % kInvariantRows, hidden.width);
}

void check_draft(const DraftOp& op, const StepLayout& step, const StepLimits& limits) {
  if (op.first_index < 1 || op.num_drafts < 1 || op.first_index + op.num_drafts - 1 > kMaxDrafts) {
    throw BackendError("drafts are numbered from 1 to " + std::to_string(kMaxDrafts));
  }
  if (std::ranges::any_of(step.runs, [&](const Run& run) { return run.num_rows < op.first_row + op.num_drafts; })) {
    throw BackendError("a run has too few rows for its drafts");
  }
  if (std::ssize(step.runs) * op.num_drafts > limits.max_outputs || op.head->spec().num_outputs() > limits.vocab_size) {
    throw BackendError("the drafts' logits are more than the backend was prepared for");
  }
  if (!step.draft_sampling.empty() && step.draft_sampling.size() != step.runs.size()) {
    throw BackendError("sampled drafts need settings for each run");
  }
}

SampleSettings draft_settings(const StepLayout& step, int run, int index) {
  if (step.draft_sampling.empty()) return {};
  const SampleSettings& given = step.draft_sampling[run];
  return {.temperature = given.temperature,
          .top_k = given.top_k,
          .top_p = given.top_p,
          .min_p = given.min_p,
          .seed = given.seed,
          .draw = given.draw + index - 1};
}

float share_of_top(const SampleResult& result) {
  float total = 0;
  for (const TokenLogprob& it : result.top) total += std::exp(it.logprob);
  const float share = std::exp(result.chosen.logprob) / total;
  return std::isnan(share) ? 0 : std::min(share, 1.0F);
}

float predicted_confidence(const DraftOp& op, const float* hidden, const float* markov_row, int rank) {
  const int width = op.head->spec().num_inputs;
  const float bias = op.confidence_bias != nullptr ? *op.confidence_bias : 0;
  return reference::sigmoid(reference::dot(op.confidence_weight, hidden, width) +
                            reference::dot(op.confidence_weight + width, markov_row, rank) + bias);
}

}  // namespace

void HostBackend::pair_with_previous(const PairOp& op) {
  const int width = op.hidden.width;
  int row = 0;
  for (const Run& run : step_.runs) {
    for (int index = 0; index < run.num_rows; ++index, ++row) {
      float* second_half =
          std::copy_n(row_at(floats(op.embedded), row, width), width, row_at(floats(op.output), row, 2 * width));
      if (run.first_position + index == 0) {
        std::fill_n(second_half, width, 0.0F);
        continue;
      }
      const float* previous = index > 0 ? row_at(floats(op.hidden.rows), row - 1, width)
                                        : remembered_row(op.hidden, run.slot, run.first_position - 1);
      if (op.norm_weight == nullptr) {
        std::copy_n(previous, width, second_half);
      } else {
        reference::rms_norm(second_half, previous, op.norm_weight, width, op.epsilon);
      }
    }
  }
}

void HostBackend::remember(const HiddenRows& hidden) {
  int first_row = 0;
  for (const Run& run : step_.runs) {
    for (int index = std::max(run.num_rows - kInvariantRows, 0); index < run.num_rows; ++index) {
      std::copy_n(row_at(floats(hidden.rows), first_row + index, hidden.width), hidden.width,
                  remembered_row(hidden, run.slot, run.first_position + index));
    }
    first_row += run.num_rows;
  }
}

// The logits are spread over the target's vocabulary, so that each meets the noise of the target's id.
Draft HostBackend::choose_draft(const DraftOp& op, const float* logits, SampleSettings settings) const {
  std::vector<float> spread(limits_.vocab_size, -INFINITY);
  const int num_outputs = op.head->spec().num_outputs();
  for (int i = 0; i < num_outputs; ++i) spread[op.token_ids != nullptr ? op.token_ids[i] : i] = logits[i];
  if (op.confidence_weight == nullptr) settings.num_top_logprobs = kConfidenceTokens;
  const SampleResult result = sample_row(spread, {settings});
  return {result.chosen.token, op.confidence_weight == nullptr ? share_of_top(result) : 0};
}

void HostBackend::draft(const DraftOp& op) {
  check_draft(op, step_, limits_);
  const auto num_runs = static_cast<int>(step_.runs.size());
  const int width = op.head->spec().num_inputs;
  const int num_outputs = op.head->spec().num_outputs();
  const int rank = op.markov_in != nullptr ? op.markov_in->spec().num_inputs : 0;

  std::vector<float> hidden;  // [runs][num_drafts][width]
  std::vector<TokenId> previous_tokens;
  int first_row = 0;
  for (const Run& run : step_.runs) {
    const float* rows = row_at(floats(op.hidden), first_row + op.first_row, width);
    hidden.insert(hidden.end(), rows, row_at(rows, op.num_drafts, width));
    previous_tokens.push_back(step_.tokens[first_row]);
    first_row += run.num_rows;
  }
  multiply_dense_rows(*op.head, hidden, op.logits);

  std::vector<float> markov_rows(static_cast<size_t>(num_runs) * rank);
  std::vector<float> markov_logits(rank > 0 ? static_cast<size_t>(num_runs) * num_outputs : 0);
  for (int i = 0; i < op.num_drafts; ++i) {
    if (rank > 0) {
      for (int run = 0; run < num_runs; ++run) {
        read_matrix_row(*op.markov_in, previous_tokens[run], std::span(row_at(markov_rows.data(), run, rank), rank));
      }
      multiply_dense_rows(*op.markov_out, markov_rows, markov_logits.data());
    }
    pool_.for_each(num_runs, [&](int run) {
      const int row = run * op.num_drafts + i;
      float* logits = row_at(op.logits, row, num_outputs);
      if (rank > 0) reference::add_scaled(logits, 1, row_at(markov_logits.data(), run, num_outputs), num_outputs);
      Draft chosen = choose_draft(op, logits, draft_settings(step_, run, op.first_index + i));
      if (op.confidence_weight != nullptr) {
        chosen.confidence =
            predicted_confidence(op, row_at(hidden.data(), row, width), row_at(markov_rows.data(), run, rank), rank);
      }
      previous_tokens[run] = chosen.token;
      slots_.at(step_.runs[run].slot).drafts[op.first_index + i - 1] = chosen;
    });
  }
}

}  // namespace outrider::kernels
