// Every size and offset that loading will use, known before anything is allocated.
#pragma once

#include <algorithm>
#include <cstddef>
#include <functional>
#include <optional>
#include <vector>

#include "config/engine_settings.h"
#include "engine/machine/machine.h"
#include "engine/memory/ledger.h"
#include "engine/memory/placement.h"
#include "engine/models/description.h"
#include "kernels/backend.h"

namespace outrider::engine {

struct PlacedMatrix {
  MatrixId id{};
  size_t num_bytes = 0;
  size_t source_bytes = 0;  // of the file, in memory while it is loaded
  size_t offset = 0;
};

// One site's weights in one buffer. The vectors are small, so each site has them all.
struct WeightsLayout {
  std::vector<size_t> vector_offsets;  // in the order of the description's list
  // In the order of loading. The largest go first, so that their sources are gone before the host's memory fills.
  std::vector<PlacedMatrix> matrices;
  size_t num_bytes = 0;
};

// Offsets into one buffer. Every layer uses the same ones, the drafter's too.
struct ActivationsLayout {
  size_t residual = 0;
  size_t normed = 0;
  size_t projected = 0;    // a mixer's input, or a dense block's hidden values
  size_t mixed = 0;        // a mixer's output, or rows of the stream that a product reads in place of the normed ones
  size_t keys_values = 0;  // of attention blocks that project them apart from the queries
  size_t logits = 0;
  size_t branches = 0;  // a second residual, in which experts and the dense block beside them meet
  size_t layer_inputs = 0;
  size_t num_bytes = 0;
};

// An item (a KV page, or a slot of recurrent state or rings) holds its layers end to end, and then the drafter's part.
// Where a model is split, the host's layers come first in the numbering, and lie in a buffer of their own.
struct PoolLayout {
  int num_items = 0;
  int num_layers = 0;  // on the main device
  size_t layer_bytes = 0;
  int num_draft_layers = 0;
  size_t draft_layer_bytes = 0;
  int num_host_layers = 0;
  size_t host_layer_bytes = 0;
  bool holds_rings = false;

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

// Rings hold keys and values, as pages do.
inline Purpose purpose_of_slots(const PoolLayout& slots) {
  return slots.holds_rings ? Purpose::kKvCache : Purpose::kRecurrentState;
}

// What a drafter asks of the plan. The default is no drafter.
struct DraftNeeds {
  int max_drafts = 0;
  const ModelDescription* network = nullptr;  // null for a drafter on the host, which needs nothing below
  int feature_width = 0;                      // values a row that it keeps from the target's pass
  bool remembers_rows = false;                // each slot holds kernels::HiddenRows::memory
  int num_token_ids = 0;                      // of a reduced vocabulary
  std::function<size_t(const kernels::StepLimits&)> host_bytes;  // or empty for none
};

// The drafter's two buffers.
struct DraftsLayout {
  int max_drafts = 0;
  WeightsLayout weights;
  size_t features = 0;
  size_t token_ids = 0;
  size_t num_bytes = 0;  // of those two
  size_t host_bytes = 0;

  [[nodiscard]] size_t device_bytes() const;
};

// What the CPU has of a split model.
struct HostLayout {
  WeightsLayout weights;
  ActivationsLayout activations;
  size_t workspace_bytes = 0;
};

struct Plan {
  bool uses_gpu = false;  // as the main site
  Placement placement;
  kernels::StepLimits limits;  // max_context_tokens is -c, and max_runs is -np
  int row_tile = 1;            // products cost the same up to the next multiple of this many rows
  int max_shared_rows = 0;     // as in StepBudget
  WeightsLayout weights;       // these three are the main site's
  ActivationsLayout activations;
  kernels::WorkspaceBytes workspace;
  HostLayout host;
  PoolLayout pages;
  PoolLayout slots;
  PoolLayout snapshots;  // laid out as slots are; none where a slot holds nothing
  DraftsLayout drafts;
  size_t rank_head_bytes = 0;  // on the host
  size_t scratch_bytes = 0;    // the most that reading one tensor takes besides the tensor
};

// The rows of a step, where -b and -ub leave the choice.
inline constexpr int kGpuStepRows = 4096;
inline constexpr int kGpuSharedDenseRows = 1024;  // while streams wait; a step of experts is short anyway
inline constexpr int kCpuStepRows = 256;

// The CPU's share makes a step long, and running streams wait for it.
inline constexpr int kHostExpertStepRows = 512;

constexpr int pages_for(int num_tokens) { return (num_tokens + kernels::kPageTokens - 1) / kernels::kPageTokens; }

// The settings that decide memory, with nothing left open.
struct Choice {
  int num_gpu_layers = 0;  // at most the model's
  int num_cpu_expert_layers = 0;
  int context_tokens = 0;
  int max_sequences = 0;
  int max_step_rows = 0;  // lowers a step that -ub leaves open; 0 does not
  int num_snapshots = 0;
};

// Lays one model out in many ways, each in microseconds. It touches no device, and its arguments must outlive it.
// It throws BackendError for a shape that a backend cannot run.
class Planner {
 public:
  // `gpu` may be null, and then no choice may have layers on it. `min_driver_bytes` is for a driver that has turned out
  // to take more than its sizer said.
  Planner(const ModelDescription& model, DraftNeeds draft, const config::EngineSettings& settings,
          const kernels::Sizer* gpu, const kernels::Sizer& cpu, size_t scratch_bytes = 0, size_t min_driver_bytes = 0);

  [[nodiscard]] const ModelDescription& model() const { return model_; }
  [[nodiscard]] bool has_gpu() const { return gpu_ != nullptr; }
  [[nodiscard]] Plan lay_out(const Choice& choice) const;

 private:
  [[nodiscard]] Placement place(const Choice& choice) const;
  [[nodiscard]] kernels::StepLimits choose_limits(const Choice& choice, const Placement& placement) const;
  void lay_out_pools(Plan& plan, const kernels::Sizer& main) const;
  void lay_out_drafter(Plan& plan, const kernels::Sizer& main) const;

  const ModelDescription& model_;
  DraftNeeds draft_;
  const config::EngineSettings& settings_;
  const kernels::Sizer* gpu_;
  const kernels::Sizer& cpu_;
  size_t scratch_bytes_;
  size_t min_driver_bytes_;
  std::vector<int> matrix_stages_;
  std::vector<PlacedMatrix> gpu_matrices_;  // all, in the order of loading
  std::vector<PlacedMatrix> cpu_matrices_;
};

}  // namespace outrider::engine
