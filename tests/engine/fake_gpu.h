// The reference backend, made to behave as a GPU does.
#pragma once

#include <cstdint>
#include <deque>
#include <functional>
#include <map>
#include <memory>
#include <vector>

#include "kernels/host/host_backend.h"

namespace outrider::testing {

// No op runs until its step is collected or drafts are read, and a replay repeats the calls that were recorded the
// first time.
class FakeGpu : public kernels::Backend {
 public:
  explicit FakeGpu(bool is_asynchronous = true);

  // Queues an op of the test's own. It gets the step with kLastSampled and drafts looked up.
  void queue(std::function<void(const kernels::StepLayout&)> op);

  size_t free_bytes = size_t{80} << 30U;
  size_t max_held_bytes = SIZE_MAX;  // regions fail to grow past it together
  size_t held_bytes = 0;
  int num_steps_before_failure = -1;
  bool fails_downloads = false;
  std::function<void(std::vector<kernels::SampleRequest>&)> tamper;  // with each step's requests
  int num_steps = 0;
  int num_rows = 0;
  int most_queued_steps = 0;

  kernels::DeviceInfo info() const override { return {"cuda", "fake", "cuda:0", 3.0e12, 798e12}; }
  std::optional<kernels::DeviceMemory> memory() const override { return {{free_bytes, free_bytes}}; }
  DType activation_type() const override { return inner_->activation_type(); }
  bool is_asynchronous() const override { return is_asynchronous_; }

  size_t matrix_bytes(const kernels::MatrixSpec& spec) const override { return inner_->matrix_bytes(spec); }
  size_t kv_page_bytes(const kernels::AttentionShape& shape) const override { return inner_->kv_page_bytes(shape); }
  size_t delta_state_bytes(const kernels::DeltaNetShape& shape) const override {
    return inner_->delta_state_bytes(shape);
  }
  kernels::WorkspaceBytes workspace_bytes(const kernels::StepLimits& limits) const override {
    return {1024 + inner_->workspace_bytes(limits).device, 512};
  }

  std::unique_ptr<kernels::Region> reserve(size_t max_bytes) override;
  void upload(void* destination, std::span<const std::byte> source) override {
    run_all();
    inner_->upload(destination, source);
  }
  void download(std::span<std::byte> destination, const void* source) override {
    if (fails_downloads) throw kernels::BackendError("the copy failed");
    run_all();
    inner_->download(destination, source);
  }
  void copy(void* destination, const void* source, size_t num_bytes) override;
  void prepare(const kernels::StepLimits& limits, std::byte* workspace) override;
  std::unique_ptr<kernels::Matrix> load_matrix(const kernels::MatrixSpec& spec, std::span<const kernels::HostRows> rows,
                                               std::byte* storage) override {
    return inner_->load_matrix(spec, rows, storage);
  }

  void set_step(const kernels::StepLayout& layout) override;
  void replay(int key, const std::function<void()>& ops) override;
  void embed(const kernels::Matrix& table, const kernels::Stream& stream) override;
  void normalize(const kernels::Stream& stream, int width) override;
  void project(const kernels::Matrix& matrix, const float* bias, kernels::Activations input,
               kernels::Activations output) override;
  void project_into_stream(const kernels::Matrix& matrix, const float* bias, kernels::Activations input,
                           const kernels::Stream& stream) override;
  void attention(const kernels::AttentionOp& op) override;
  void delta_net(const kernels::DeltaNetOp& op) override;
  void experts(const kernels::ExpertsOp& op) override;
  void project_logits(const kernels::Matrix& head, const float* bias, kernels::Activations input,
                      float* logits) override;
  void cap_logits(float* logits, int num_tokens, float cap) override;
  void add_to_stream(const float* rows, const kernels::Stream& stream, int width) override;
  void activate(const kernels::ActivateOp& op) override;
  void mix_layer_inputs(const kernels::LayerInputsOp& op) override;
  void layer_norm(const kernels::LayerNormOp& op) override;
  void project_adapted(const kernels::AdaptedProductOp& op) override;
  void pair_with_previous(const kernels::PairOp& op) override;
  void remember(const kernels::HiddenRows& hidden) override;
  void draft(const kernels::DraftOp& op) override;
  std::array<kernels::Draft, kernels::kMaxDrafts> read_drafts(int slot) override;
  void sample(float* logits, std::span<const kernels::SampleRequest> requests) override;
  std::vector<kernels::SampleResult> collect() override;

 private:
  class CountedRegion;
  using Op = std::function<void(const kernels::StepLayout&)>;
  struct QueuedStep {
    kernels::StepLayout layout;
    std::vector<Op> ops;
    float* logits = nullptr;
    std::vector<kernels::SampleRequest> requests;
    bool is_ended = false;  // by sampling
  };

  void close_open_ops();
  void run_all();
  void run_oldest();

  std::unique_ptr<kernels::HostBackend> inner_;
  bool is_asynchronous_;
  QueuedStep open_;
  std::deque<QueuedStep> queued_;  // steps and drafters' passes that have not run
  int num_uncollected_steps_ = 0;
  std::deque<std::vector<kernels::SampleResult>> results_;
  std::map<int, std::vector<Op>> recordings_;
};

}  // namespace outrider::testing
