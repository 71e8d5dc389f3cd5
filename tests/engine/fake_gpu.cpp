#include "tests/engine/fake_gpu.h"

#include "kernels/adapter_ops.h"
#include "kernels/encoder_ops.h"

#include <algorithm>
#include <utility>

#include "kernels/reference/reference_backend.h"

namespace outrider::testing {

using namespace kernels;

class FakeGpu::CountedRegion final : public Region {
 public:
  CountedRegion(FakeGpu& gpu, size_t max_bytes) : gpu_(gpu), inner_(gpu.inner_->reserve(max_bytes)) {}
  ~CountedRegion() override { gpu_.held_bytes -= num_bytes_; }

  [[nodiscard]] std::byte* data() const override { return inner_->data(); }
  size_t resize(size_t num_bytes) override {
    const size_t other_bytes = gpu_.held_bytes - num_bytes_;
    if (num_bytes > num_bytes_ && other_bytes + num_bytes > gpu_.max_held_bytes) throw OutOfMemory("out of memory");
    if (num_bytes < num_bytes_) gpu_.run_all();
    num_bytes_ = inner_->resize(num_bytes);
    gpu_.held_bytes = other_bytes + num_bytes_;
    return num_bytes_;
  }

 private:
  FakeGpu& gpu_;
  std::unique_ptr<Region> inner_;
  size_t num_bytes_ = 0;
};

FakeGpu::FakeGpu(bool is_asynchronous)
    : inner_(std::make_unique<ReferenceBackend>(1)), is_asynchronous_(is_asynchronous) {}

void FakeGpu::queue(Op op) { open_.ops.push_back(std::move(op)); }

std::unique_ptr<Region> FakeGpu::reserve(size_t max_bytes) { return std::make_unique<CountedRegion>(*this, max_bytes); }

void FakeGpu::prepare(const StepLimits& limits, std::byte* workspace) { inner_->prepare(limits, workspace); }

void FakeGpu::set_step(const StepLayout& layout) {
  close_open_ops();
  open_ = {layout};
}

void FakeGpu::close_open_ops() {
  if (!open_.ops.empty()) queued_.push_back({open_.layout, std::exchange(open_.ops, {})});
}

void FakeGpu::run_all() {
  close_open_ops();
  while (!queued_.empty()) run_oldest();
}

void FakeGpu::copy(void* destination, const void* source, size_t num_bytes) {
  close_open_ops();
  queued_.push_back({{}, {[=, this](const StepLayout&) { inner_->copy(destination, source, num_bytes); }}});
}

void FakeGpu::run_oldest() {
  const QueuedStep step = std::move(queued_.front());
  queued_.pop_front();
  inner_->set_step(step.layout);
  for (const Op& op : step.ops) op(inner_->step());
  if (!step.is_ended) return;
  inner_->sample(step.logits, step.requests);
  results_.push_back(inner_->collect());
}

void FakeGpu::replay(int key, const std::function<void()>& ops) {
  if (!recordings_.contains(key)) {
    std::vector<Op> earlier = std::exchange(open_.ops, {});
    ops();
    recordings_[key] = std::exchange(open_.ops, std::move(earlier));
  }
  for (const Op& op : recordings_[key]) queue(op);
}

void FakeGpu::embed(const Matrix& table, const Stream& stream) {
  queue([=, this, &table](const StepLayout&) { inner_->embed(table, stream); });
}

void FakeGpu::normalize(const Stream& stream, int width) {
  queue([=, this](const StepLayout&) { inner_->normalize(stream, width); });
}

void FakeGpu::project(const Matrix& matrix, const float* bias, Activations input, Activations output) {
  queue([=, this, &matrix](const StepLayout&) { inner_->project(matrix, bias, input, output); });
}

void FakeGpu::project_into_stream(const Matrix& matrix, const float* bias, Activations input, const Stream& stream) {
  queue([=, this, &matrix](const StepLayout&) { inner_->project_into_stream(matrix, bias, input, stream); });
}

void FakeGpu::attention(const AttentionOp& op) {
  queue([op, this](const StepLayout&) { inner_->attention(op); });
}

void FakeGpu::delta_net(const DeltaNetOp& op) {
  queue([op, this](const StepLayout&) { inner_->delta_net(op); });
}

void FakeGpu::experts(const ExpertsOp& op) {
  queue([op, this](const StepLayout&) { inner_->experts(op); });
}

void FakeGpu::project_logits(const Matrix& head, const float* bias, Activations input, float* logits) {
  queue([=, this, &head](const StepLayout&) { inner_->project_logits(head, bias, input, logits); });
}

void FakeGpu::cap_logits(float* logits, int num_tokens, float cap) {
  queue([=, this](const StepLayout&) { inner_->cap_logits(logits, num_tokens, cap); });
}

void FakeGpu::add_to_stream(const float* rows, const kernels::Stream& stream, int width) {
  queue([=, this](const StepLayout&) { inner_->add_to_stream(rows, stream, width); });
}

void FakeGpu::activate(const kernels::ActivateOp& op) {
  queue([=, this](const StepLayout&) { inner_->activate(op); });
}

void FakeGpu::mix_layer_inputs(const kernels::LayerInputsOp& op) {
  queue([=, this](const StepLayout&) { inner_->mix_layer_inputs(op); });
}

void FakeGpu::layer_norm(const kernels::LayerNormOp& op) {
  queue([=, this](const StepLayout&) { inner_->layer_norm(op); });
}

void FakeGpu::project_adapted(const kernels::AdaptedProductOp& op) {
  queue([=, this](const StepLayout&) { inner_->project_adapted(op); });
}

void FakeGpu::pair_with_previous(const PairOp& op) {
  queue([op, this](const StepLayout&) { inner_->pair_with_previous(op); });
}

void FakeGpu::remember(const HiddenRows& hidden) {
  queue([hidden, this](const StepLayout&) { inner_->remember(hidden); });
}

void FakeGpu::draft(const DraftOp& op) {
  queue([op, this](const StepLayout&) { inner_->draft(op); });
}

std::array<Draft, kMaxDrafts> FakeGpu::read_drafts(int slot) {
  run_all();
  return inner_->read_drafts(slot);
}

void FakeGpu::sample(float* logits, std::span<const SampleRequest> requests) {
  if (open_.layout.is_drafting) throw BackendError("a drafter's pass does not end with sampling");
  if (num_uncollected_steps_ == kMaxQueuedSteps) throw BackendError("too many steps are queued");
  open_.logits = logits;
  open_.requests.assign(requests.begin(), requests.end());
  if (tamper) tamper(open_.requests);
  ++num_steps;
  num_rows += open_.layout.num_rows();
  open_.is_ended = true;
  queued_.push_back(std::exchange(open_, {}));
  most_queued_steps = std::max(most_queued_steps, ++num_uncollected_steps_);
}

std::vector<SampleResult> FakeGpu::collect() {
  if (num_uncollected_steps_ == 0) throw BackendError("no step is queued");
  if (num_steps_before_failure-- == 0) throw BackendError("the device fell off the bus");
  while (results_.empty()) run_oldest();
  --num_uncollected_steps_;
  std::vector<SampleResult> results = std::move(results_.front());
  results_.pop_front();
  return results;
}

}  // namespace outrider::testing
