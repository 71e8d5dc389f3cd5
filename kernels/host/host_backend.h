// What the backends that compute in host memory have in common: memory, the step, drafts, and the queue of results.
#pragma once

#include <deque>

#include "kernels/backend.h"
#include "kernels/host/adapters.h"
#include "kernels/host/thread_pool.h"

namespace outrider::kernels {

constexpr size_t aligned_bytes(size_t num_bytes) { return (num_bytes + 255) / 256 * 256; }

// Row `row` of a dense buffer.
template <typename Value>
Value* row_at(Value* rows, int row, int width) {
  return rows + static_cast<ptrdiff_t>(row) * width;
}

inline float* floats(Activations activations) { return static_cast<float*>(activations.data); }

template <typename Value>
Value* pool_item(const PoolView& pool, int index) {
  return reinterpret_cast<Value*>(pool.base + static_cast<size_t>(index) * pool.stride_bytes);
}

// Each throws BackendError for a shape that has no meaning.
void check_matrix_spec(const MatrixSpec& spec);
void check_attention_shape(const AttentionShape& shape);
void check_delta_net_shape(const DeltaNetShape& shape);

// Throws BackendError if a run logs or folds drafts that a state of this shape cannot hold.
void check_logged_drafts(const DeltaNetShape& shape, const StepLayout& step);

// Ops run at once, on FP32 activations.
class HostBackend : public Backend {
 public:
  explicit HostBackend(int num_threads) : pool_(num_threads) {}

  [[nodiscard]] std::optional<DeviceMemory> memory() const final { return std::nullopt; }
  [[nodiscard]] DType activation_type() const final { return DType::kF32; }
  [[nodiscard]] bool is_asynchronous() const final { return false; }

  [[nodiscard]] std::unique_ptr<Region> reserve(size_t max_bytes) final;
  void upload(void* destination, std::span<const std::byte> source) final;
  void download(std::span<std::byte> destination, const void* source) final;
  void copy(void* destination, const void* source, size_t num_bytes) final;

  void prepare(const StepLimits& limits, std::byte* workspace) override;
  void set_step(const StepLayout& layout) override;
  void replay(int /*key*/, const std::function<void()>& ops) override { ops(); }
  void cap_logits(float* logits, int num_tokens, float cap) override;
  void add_to_stream(const float* rows, const Stream& stream, int width) override;
  void activate(const ActivateOp& op) override;
  void mix_layer_inputs(const LayerInputsOp& op) override;
  void layer_norm(const LayerNormOp& op) override;
  void project_adapted(const AdaptedProductOp& op) override;
  void pair_with_previous(const PairOp& op) override;
  void remember(const HiddenRows& hidden) override;
  void draft(const DraftOp& op) override;
  [[nodiscard]] std::array<Draft, kMaxDrafts> read_drafts(int slot) final { return slots_.at(slot).drafts; }
  void sample(float* logits, std::span<const SampleRequest> requests) override;
  [[nodiscard]] std::vector<SampleResult> collect() final;

  // Its tokens are real ones: kLastSampled and drafts have been looked up.
  [[nodiscard]] const StepLayout& step() const { return step_; }

 protected:
  // May overwrite the logits. Runs on any of the pool's threads, beside the step's other outputs. The adjustments
  // already hold the counts of the last sampled token and of drafts.
  [[nodiscard]] virtual SampleResult sample_row(std::span<float> logits, const SampleRequest& request) const = 0;
  virtual void read_matrix_row(const Matrix& matrix, int row, std::span<float> values) const = 0;
  // output[rows][num_outputs] = matrix * input[rows][num_inputs], for up to StepLimits::max_rows rows.
  virtual void multiply_dense_rows(const Matrix& matrix, std::span<const float> input, float* output) = 0;
  // output[i], in rows `output_width` apart, = the op's product with its adapters' terms, for the step's row rows[i].
  virtual void multiply_adapted(const AdaptedProductOp& op, std::span<const int> rows, float* output,
                                int output_width) = 0;
  // Multiplies by A. The results take the workspace's rows from `first_row` on. `adapters` may be null.
  AdapterTerms reduce_rows(const Matrix& matrix, const MatrixAdapters* adapters, int expert, const AdaptedRows& rows,
                           size_t first_row = 0);

  [[nodiscard]] ThreadPool& pool() { return pool_; }
  [[nodiscard]] int num_threads() const { return pool_.num_threads(); }

 private:
  struct Slot {
    TokenId last_sampled = 0;
    std::array<Draft, kMaxDrafts> drafts{};
  };

  [[nodiscard]] SampleRequest with_slot_counts(SampleRequest request) const;
  [[nodiscard]] Draft choose_draft(const DraftOp& op, const float* logits, SampleSettings settings) const;

  ThreadPool pool_;
  StepLimits limits_;
  AdapterWorkspace adapter_workspace_;
  StepLayout step_;
  std::vector<Slot> slots_;
  std::deque<std::vector<SampleResult>> results_;
};

}  // namespace outrider::kernels
