// What the backends that compute in host memory have in common: memory, the step, and the queue of results.
#pragma once

#include <deque>

#include "kernels/backend.h"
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

  void prepare(const StepLimits& limits, std::byte* workspace) override;
  void set_step(const StepLayout& layout) override;
  void replay(int /*key*/, const std::function<void()>& ops) override { ops(); }
  void sample(float* logits, std::span<const SampleRequest> requests) override;
  [[nodiscard]] std::vector<SampleResult> collect() final;

 protected:
  // May overwrite the logits. Runs on any of the pool's threads, beside the step's other outputs.
  [[nodiscard]] virtual SampleResult sample_row(std::span<float> logits, const SampleRequest& request,
                                                TokenId last_sampled) const = 0;

  [[nodiscard]] ThreadPool& pool() { return pool_; }
  [[nodiscard]] int num_threads() const { return pool_.num_threads(); }
  // Its tokens are real ones: kLastSampled has been looked up.
  [[nodiscard]] const StepLayout& step() const { return step_; }

 private:
  ThreadPool pool_;
  StepLimits limits_;
  StepLayout step_;
  std::vector<TokenId> last_sampled_;  // by slot
  std::deque<std::vector<SampleResult>> results_;
};

}  // namespace outrider::kernels
