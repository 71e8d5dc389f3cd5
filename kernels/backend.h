// The one interface between the engine and a device.
#pragma once

#include <array>
#include <cstddef>
#include <functional>
#include <memory>
#include <optional>
#include <span>
#include <stdexcept>
#include <string>
#include <vector>

#include "kernels/matrix.h"
#include "kernels/ops.h"
#include "kernels/sampling.h"
#include "kernels/step.h"

namespace outrider::kernels {

// The device failed, ran out of memory, or cannot run a shape. The message names the cause.
class BackendError : public std::runtime_error {
 public:
  using std::runtime_error::runtime_error;
};

// Memory could not be had. Nothing is broken, and what was there before is still there.
class OutOfMemory : public BackendError {
 public:
  using BackendError::BackendError;
};

struct DeviceInfo {
  std::string backend;  // "reference", "cpu" or "cuda"
  std::string name;     // "NVIDIA H100 80GB HBM3", "AVX2, 8 threads"
  std::string pool;     // the memory it allocates from: "host" or "cuda:N"
  // Ceilings from the device's data, for benchmarks; 0 where unknown.
  double peak_bytes_per_second = 0;
  double peak_flops = 0;
};

struct DeviceMemory {
  size_t total_bytes = 0;
  size_t free_bytes = 0;
};

// A fixed range of addresses whose first part is backed by memory, so that a pool can grow under a captured graph.
class Region {
 public:
  Region() = default;
  Region(const Region&) = delete;
  Region& operator=(const Region&) = delete;
  virtual ~Region() = default;

  [[nodiscard]] virtual std::byte* data() const = 0;
  // Backs the first `num_bytes`, rounded up to kRegionGranuleBytes, and gives back the rest. New memory reads as zero.
  // Growing may be done while steps are queued; shrinking waits for them, and may keep the rest of a large mapping.
  // Returns the bytes now held. Throws OutOfMemory.
  virtual size_t resize(size_t num_bytes) = 0;
  // The host supplies a page only when it is first written. This makes it supply all that are backed.
  virtual void commit() {}
};

inline constexpr size_t kRegionGranuleBytes = size_t{2} << 20U;

// The largest step and the shapes that a backend must be ready for.
struct StepLimits {
  int max_rows = 0;
  int max_runs = 0;            // slots count from 0 up to this
  int max_outputs = 0;         // rows with logits
  int max_context_tokens = 0;  // of one sequence
  int max_matrix_inputs = 0;
  int vocab_size = 0;
  std::optional<AttentionShape> attention;
  std::optional<DeltaNetShape> delta_net;
  std::optional<ExpertsShape> experts;
  std::optional<AttentionShape> draft_attention;
  std::optional<AttentionShape> ring_attention;  // the other two are never rings
  std::optional<AttentionShape> draft_ring_attention;
  int norm_branch_width = 0;  // the stream's width, if an op may have a gain, a branch_norm or a scale
  int num_adapters = 0;
  int max_adapter_ranks = 0;    // on one matrix, of all adapters together
  int max_adapted_outputs = 0;  // of one matrix, with gate and up counted apart
};

// The most that a driver takes for itself.
struct DriverBytes {
  size_t device = 0;
  size_t host = 0;
};

struct WorkspaceBytes {
  size_t device = 0;   // the caller provides it
  size_t staging = 0;  // host memory that the backend takes itself, because it must be page-locked
  DriverBytes driver;  // for its context and the kernels
  DriverBytes graphs;  // for recorded replays
};

struct KernelTime {
  std::string name;
  int num_launches = 0;
  double seconds = 0;
  double idle_seconds = 0;  // of those, from its end until the next kernel's inputs were ready
  double num_bytes = 0;     // of weights, caches and activations that it must move; 0 where not counted
  double num_flops = 0;
};

struct AdaptedProductOp;  // adapter_ops.h
struct LayerNormOp;       // encoder_ops.h

// What a plan needs to know of a backend. It touches no device, so there can be one for a device that is not here.
class Sizer {
 public:
  Sizer() = default;
  Sizer(const Sizer&) = delete;
  Sizer& operator=(const Sizer&) = delete;
  virtual ~Sizer() = default;

  [[nodiscard]] virtual DeviceInfo info() const = 0;
  [[nodiscard]] virtual DType activation_type() const = 0;  // F32 or F16

  // In multiples of 256 bytes. They throw BackendError for a shape that the backend cannot run.
  [[nodiscard]] virtual size_t matrix_bytes(const MatrixSpec& spec) const = 0;
  [[nodiscard]] virtual size_t kv_page_bytes(const AttentionShape& shape) const = 0;
  [[nodiscard]] virtual size_t delta_state_bytes(const DeltaNetShape& shape) const = 0;
  [[nodiscard]] virtual WorkspaceBytes workspace_bytes(const StepLimits& limits) const = 0;
};

// Used by one thread at a time. Ops are queued in order and may run later; none allocates device memory.
// A step is: set_step, ops (directly or inside replay), sample, and later collect. Earlier steps may be collected, and
// the drafts that came before it read, at any point of it.
class Backend : public Sizer {
 public:
  // As the driver reports it; empty for the host. This alone may be called from any thread.
  [[nodiscard]] virtual std::optional<DeviceMemory> memory() const = 0;

  // Addresses only, until the region is resized. It must not outlive the backend.
  [[nodiscard]] virtual std::unique_ptr<Region> reserve(size_t max_bytes) = 0;
  // Both wait for queued ops and for the copy.
  virtual void upload(void* destination, std::span<const std::byte> source) = 0;
  virtual void download(std::span<std::byte> destination, const void* source) = 0;
  // Queued like an op, but between steps. The two ranges are apart, and aligned to 256 bytes.
  virtual void copy(void* destination, const void* source, size_t num_bytes) = 0;

  // Comes before any load_matrix or step. `workspace` is workspace_bytes(limits).device of zeroed memory. Calling it
  // again starts afresh: recorded replays and uncollected results are dropped.
  virtual void prepare(const StepLimits& limits, std::byte* workspace) = 0;
  // Repacks one HostRows a part into `storage`, which is matrix_bytes(spec) long. The rows may be freed on return.
  [[nodiscard]] virtual std::unique_ptr<Matrix> load_matrix(const MatrixSpec& spec, std::span<const HostRows> rows,
                                                            std::byte* storage) = 0;

  // The ops that follow work on this step's rows. The layout is copied.
  virtual void set_step(const StepLayout& layout) = 0;
  // Queues what `ops` queues. For one `key`, it must make the same calls with the same arguments in every step, since
  // a backend may record them once and replay the recording in later steps of a similar size.
  virtual void replay(int key, const std::function<void()>& ops) = 0;

  // residual = the table's row for each token.
  virtual void embed(const Matrix& table, const Stream& stream) = 0;
  // Leaves the residual as it is, and does the rest of what an op that writes the stream does.
  virtual void normalize(const Stream& stream, int width) = 0;
  // output[rows][padded_width] = matrix * input + bias. `bias` is [num_outputs] or null, and null if gated.
  virtual void project(const Matrix& matrix, const float* bias, Activations input, Activations output) = 0;
  // residual += matrix * input + bias.
  virtual void project_into_stream(const Matrix& matrix, const float* bias, Activations input,
                                   const Stream& stream) = 0;
  virtual void attention(const AttentionOp& op) = 0;
  virtual void delta_net(const DeltaNetOp& op) = 0;
  virtual void experts(const ExpertsOp& op) = 0;
  // logits[i][num_outputs] = head * input[output_rows[i]] + bias. `logits` has room for max_outputs rows.
  virtual void project_logits(const Matrix& head, const float* bias, Activations input, float* logits) = 0;

  // logits = cap * tanh(logits / cap), for the step's output rows.
  virtual void cap_logits(float* logits, int num_tokens, float cap) = 0;
  // residual += rows, which are [rows][width] and are not the residual.
  virtual void add_to_stream(const float* rows, const Stream& stream, int width) = 0;
  virtual void activate(const ActivateOp& op) = 0;
  virtual void mix_layer_inputs(const LayerInputsOp& op) = 0;
  virtual void layer_norm(const LayerNormOp& op) = 0;
  virtual void project_adapted(const AdaptedProductOp& op) = 0;

  // For drafters.
  virtual void pair_with_previous(const PairOp& op) = 0;
  // Keeps each run's last kInvariantRows rows.
  virtual void remember(const HiddenRows& hidden) = 0;
  virtual void draft(const DraftOp& op) = 0;
  // Waits for the ops that chose them. Element i is draft i + 1; those that no op has chosen are unspecified.
  [[nodiscard]] virtual std::array<Draft, kMaxDrafts> read_drafts(int slot) = 0;

  // Ends a step, with one request for each output row (perhaps none). It may overwrite the logits.
  virtual void sample(float* logits, std::span<const SampleRequest> requests) = 0;
  // Waits for the oldest step that was ended and not yet collected. At most kMaxQueuedSteps may be outstanding.
  [[nodiscard]] virtual std::vector<SampleResult> collect() = 0;
  // Whether ops return before they have run, so that queueing a second step keeps the device busy.
  [[nodiscard]] virtual bool is_asynchronous() const = 0;

  // Runs `work`, which may hold whole steps, with each kernel timed alone. Empty if the backend has no such timer.
  [[nodiscard]] virtual std::vector<KernelTime> profile(const std::function<void()>& work) {
    work();
    return {};
  }
};

inline constexpr int kMaxQueuedSteps = 2;

}  // namespace outrider::kernels
