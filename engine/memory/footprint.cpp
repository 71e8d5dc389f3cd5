#include "engine/memory/footprint.h"

#include <algorithm>
#include <map>

#include "engine/memory/buffer.h"
#include "engine/slots/limits.h"

namespace outrider::engine {
namespace {

using BytesByPurpose = std::map<Purpose, size_t>;

// The heap is not laid out as buffers are, so these are bounds on what was measured; `inspect measure` checks them.
constexpr size_t kCodeBytes = size_t{32} << 20U;        // with libraries and stacks
constexpr size_t kTokenizerBytesPerToken = 128;         // of the vocabulary
constexpr size_t kHeaderBytesPerToken = 256;            // likewise, until loading ends
constexpr size_t kRequestBytes = size_t{48} << 20U;     // bodies, templates, replies and compiled grammars
constexpr size_t kGrammarBytesPerToken = 96;            // of the vocabulary
constexpr size_t kConstraintBytes = size_t{10} << 20U;  // of a running sequence: its automaton and masks
constexpr size_t kIndexBytesPerToken = 32;              // of the context: prompts, and the prefix cache's index

void count_pool(const PoolLayout& layout, Purpose purpose, BytesByPurpose& main, BytesByPurpose& host) {
  main[purpose] += charged_bytes(layout.num_bytes());
  host[purpose] += charged_bytes(layout.host_bytes());
}

// The most that the host holds of weights and of the file's pages together.
size_t loading_peak_bytes(const Plan& plan) {
  size_t loaded_bytes = 0;
  size_t peak_bytes = 0;
  const auto load = [&](const WeightsLayout& layout, bool is_on_host) {
    for (const PlacedMatrix& matrix : layout.matrices) {
      const size_t written_bytes = is_on_host ? charged_bytes(matrix.offset + matrix.num_bytes) : 0;
      peak_bytes = std::max(peak_bytes, loaded_bytes + written_bytes + matrix.source_bytes);
    }
    if (is_on_host) loaded_bytes += charged_bytes(layout.num_bytes);
  };
  load(plan.weights, !plan.uses_gpu);
  load(plan.host.weights, true);
  load(plan.drafts.weights, !plan.uses_gpu);
  return peak_bytes + plan.scratch_bytes;
}

// What loading needs of the host beyond all that serving does.
size_t loading_excess_bytes(const Plan& plan, BytesByPurpose host) {
  const size_t peak_bytes = loading_peak_bytes(plan) + kHeaderBytesPerToken * plan.limits.vocab_size +
                            host[Purpose::kProgram] + host[Purpose::kDriver] + host[Purpose::kStaging];
  size_t serving_bytes = 0;
  for (const auto& [purpose, num_bytes] : host) serving_bytes += num_bytes;
  return peak_bytes - std::min(peak_bytes, serving_bytes);
}

void enter(PoolForecast& pool, const BytesByPurpose& bytes) {
  for (const auto& [purpose, num_bytes] : bytes) {
    if (num_bytes == 0) continue;
    pool.uses.push_back({pool.pool.name, std::string(purpose_name(purpose)), num_bytes});
    pool.planned_bytes += num_bytes;
  }
}

}  // namespace

std::vector<PoolForecast> footprint_of(const Plan& plan, const Machine& machine) {
  BytesByPurpose host;
  BytesByPurpose gpu;
  BytesByPurpose& main = plan.uses_gpu ? gpu : host;
  main[Purpose::kWeights] += charged_bytes(plan.weights.num_bytes);
  host[Purpose::kWeights] += charged_bytes(plan.host.weights.num_bytes) + plan.rank_head_bytes;
  main[Purpose::kActivations] += charged_bytes(plan.activations.num_bytes);
  host[Purpose::kActivations] += charged_bytes(plan.host.activations.num_bytes);
  main[Purpose::kWorkspace] += charged_bytes(plan.workspace.device);
  host[Purpose::kWorkspace] += charged_bytes(plan.host.workspace_bytes);
  host[Purpose::kStaging] += plan.workspace.staging;
  count_pool(plan.pages, Purpose::kKvCache, main, host);
  count_pool(plan.slots, purpose_of_slots(plan.slots), main, host);
  count_pool(plan.snapshots, Purpose::kSnapshots, main, host);
  main[Purpose::kDrafts] += plan.drafts.device_bytes();
  host[Purpose::kDrafts] += plan.drafts.host_bytes;
  main[Purpose::kDriver] += plan.workspace.driver.device;
  host[Purpose::kDriver] += plan.workspace.driver.host;
  main[Purpose::kGraphs] += plan.workspace.graphs.device;
  host[Purpose::kGraphs] += plan.workspace.graphs.host;
  const size_t vocab_size = plan.limits.vocab_size;
  host[Purpose::kProgram] = kCodeBytes + kTokenizerBytesPerToken * vocab_size;
  host[Purpose::kRequests] = kRequestBytes +
                             kConstraintBytes * std::min(plan.limits.max_runs, plan.limits.max_outputs) +
                             kGrammarBytesPerToken * vocab_size + kIndexBytesPerToken * plan.limits.max_context_tokens;
  host[Purpose::kRequests] += slots_host_bytes(plan.limits.max_runs, plan.limits.max_context_tokens);
  host[Purpose::kLoading] = loading_excess_bytes(plan, host);

  std::vector<PoolForecast> pools;
  for (const Pool& pool : machine.pools) pools.push_back({pool});
  if (pools.size() == 1) {
    for (const auto& [purpose, num_bytes] : gpu) host[purpose] += num_bytes;
  } else {
    enter(pools.back(), gpu);
  }
  enter(pools.front(), host);
  return pools;
}

}  // namespace outrider::engine
