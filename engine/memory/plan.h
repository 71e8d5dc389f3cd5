// Every size and offset that loading will use, known before anything is allocated.
#pragma once

#include <algorithm>
#include <cstddef>
#include <optional>
#include <stdexcept>
#include <vector>

#include "config/engine_settings.h"
#include "engine/machine/machine.h"
#include "engine/models/description.h"
#include "kernels/backend.h"

namespace outrider::engine {

// Offsets into one buffer, in the order of the description's lists.
struct WeightsLayout {
  std::vector<size_t> matrix_offsets;
  std::vector<size_t> vector_offsets;
  size_t num_bytes = 0;
};

// Offsets into one buffer. Every layer uses the same ones, the drafter's too.
struct ActivationsLayout {
  size_t residual = 0;
  size_t normed = 0;
  size_t projected = 0;    // a mixer's input, or a dense block's hidden values
  size_t mixed = 0;        // a mixer's output
  size_t keys_values = 0;  // of attention blocks that project them apart from the queries
  size_t logits = 0;
  size_t num_bytes = 0;
};

// An item (a KV page, or a slot of recurrent state) holds its layers end to end, and then the drafter's part. Where a
// model is split, the host's layers come first in the numbering, and lie in a buffer of their own.
struct PoolLayout {
  int num_items = 0;
  int num_layers = 0;  // on the main device
  size_t layer_bytes = 0;
  int num_draft_layers = 0;
  size_t draft_layer_bytes = 0;
  int num_host_layers = 0;
  size_t host_layer_bytes = 0;

  [[nodiscard]] int first_draft_layer() const { return num_host_layers + num_layers; }
  // These three are of the main device's buffer.
  [[nodiscard]] size_t layer_offset(int layer) const {
    return std::min(layer - num_host_layers, num_layers) * layer_bytes +
           std::max(layer - first_draft_layer(), 0) * draft_layer_bytes;
  }
  [[nodiscard]] size_t item_bytes() const { return layer_offset(first_draft_layer() + num_draft_layers); }
  [[nodiscard]] size_t num_bytes() const { return num_items * item_bytes(); }
  [[nodiscard]] size_t host_item_bytes() const { return num_host_layers * host_layer_bytes; }
  [[nodiscard]] size_t host_bytes() const { return num_items * host_item_bytes(); }
};

// What a drafter asks of the plan. The default is no drafter.
struct DraftNeeds {
  int max_drafts = 0;
  const ModelDescription* network = nullptr;  // null for a drafter on the host, which needs nothing below
  int feature_width = 0;                      // values a row that it keeps from the target's pass
  bool remembers_rows = false;                // each slot holds kernels::HiddenRows::memory
  int num_token_ids = 0;                      // of a reduced vocabulary
};

// The drafter's two buffers.
struct DraftsLayout {
  int max_drafts = 0;
  WeightsLayout weights;
  size_t features = 0;
  size_t token_ids = 0;
  size_t num_bytes = 0;  // of those two

  [[nodiscard]] size_t device_bytes() const;
};

struct Plan {
  kernels::StepLimits limits;  // max_context_tokens is -c, and max_runs is -np
  int row_tile = 1;            // products cost the same up to the next multiple of this many rows
  WeightsLayout weights;
  ActivationsLayout activations;
  kernels::WorkspaceBytes workspace;
  PoolLayout pages;
  PoolLayout slots;
  PoolLayout snapshots;  // laid out as slots are; none where a slot holds nothing
  DraftsLayout drafts;

  // With both pools full.
  [[nodiscard]] size_t device_bytes() const;
};

// The rows of a step, where -b and -ub leave the choice.
inline constexpr int kGpuStepRows = 2048;
inline constexpr int kGpuExpertStepRows = 4096;  // each expert sees few of them, and such steps are short anyway
inline constexpr int kCpuStepRows = 256;

// Kept free on a GPU for what the driver takes later: graphs, and kernels at their first use.
inline constexpr size_t kDriverReserveBytes = size_t{512} << 20U;

constexpr int pages_for(int num_tokens) { return (num_tokens + kernels::kPageTokens - 1) / kernels::kPageTokens; }

// Touches no device. Where `free_bytes` is known and too few, a context left to its default shrinks to fit; otherwise
// this throws SettingsError with the shortfall. Throws BackendError for a shape that the backend cannot run.
Plan make_plan(const ModelDescription& model, const config::EngineSettings& settings, const kernels::Backend& backend,
               std::optional<size_t> free_bytes, const DraftNeeds& draft = {});

}  // namespace outrider::engine
