// The CUDA backend: owns the queue and the workspace, and hands each op to its launcher.
#include <algorithm>
#include <array>
#include <bit>
#include <cstring>
#include <optional>
#include <string>

#include "kernels/cuda/adapters.h"
#include "kernels/cuda/chain.h"
#include "kernels/cuda/graph_cache.h"
#include "kernels/cuda/launchers.h"
#include "kernels/cuda/region.h"
#include "kernels/cuda/repack.h"
#include "kernels/cuda/sampler.h"
#include "kernels/cuda_loader/module.h"

namespace outrider::kernels::cuda {
namespace {

// Larger steps last long enough for the host to launch their kernels one by one.
constexpr int kMaxGraphRows = 256;

int device_attribute(cudaDeviceAttr attribute, int device_index) {
  int value = 0;
  check(cudaDeviceGetAttribute(&value, attribute, device_index), "reading the device's properties");
  return value;
}

cudaDeviceProp open_device(int device_index) {
  cudaDeviceProp properties{};
  check(cudaSetDevice(device_index), "opening the GPU");
  check(cudaGetDeviceProperties(&properties, device_index), "reading the device's properties");
  return properties;
}

// The plan of one step in page-locked memory, until the device has copied it.
struct PlanStaging {
  PinnedBytes bytes;
  StepPlan plan{};
  OwnedEvent copied = make_event();
};

size_t plan_bytes(const StepLimits& limits) {
  Carver carver;
  carve_step_plan(limits, carver);
  return carver.used_bytes();
}

void carve_workspace(StepContext& step, int num_multiprocessors, Carver& carver) {
  const StepLimits& limits = step.limits;
  step.plan = carve_step_plan(limits, carver);
  step.slot_tokens = carver.take<TokenId>(static_cast<size_t>(limits.max_runs) * kSlotTokens);
  step.part_mail =
      carver.take<uint4>(product_mail_vectors(std::max(limits.max_rows, limits.max_outputs), num_multiprocessors));
  step.router_counters = carver.take<uint32_t>(num_router_counters(limits));
  step.delta_counters = carver.take<uint32_t>(num_delta_counters(limits));
  step.spilled_pages = carver.take<std::byte>(spilled_pages_bytes(limits));
  step.chain_sums = carver.take<float>(kMaxChainWidth);
  step.chain_counters = carver.take<uint32_t>(2);
  step.chain_mailboxes = carver.take<std::byte>(size_t{2} * kMailboxBytes);
  step.scratch = carver.take<std::byte>(
      std::max({Repacker::staging_bytes(limits.max_matrix_inputs), gather_scratch_bytes(limits),
                sizeof(float) * limits.max_rows * limits.norm_branch_width, attention_scratch_bytes(limits),
                delta_scratch_bytes(limits), experts_scratch_bytes(limits), draft_scratch_bytes(limits),
                Sampler::scratch_bytes(limits), adapter_scratch_bytes(limits)}));
}

size_t drafts_bytes(const StepLimits& limits) { return sizeof(Draft) * kMaxDrafts * limits.max_runs; }

// Sizes that cover every step of short runs whose rows and runs round up alike: to a power of two or a product's tile.
StepCounts graph_sizes(const StepCounts& counts, const StepLimits& limits) {
  const auto power_of_two = [](int count) { return static_cast<int>(std::bit_ceil<unsigned>(count)); };
  const int ceiling = power_of_two(counts.num_rows);
  const bool fits_between = ceiling >= 128 && counts.num_rows <= ceiling / 4 * 3;
  const int num_rows = std::min(limits.max_rows, fits_between ? ceiling / 4 * 3 : ceiling);
  const int num_outputs = std::min(limits.max_outputs, std::max(num_rows, counts.num_outputs));
  return {.num_rows = num_rows,
          .num_outputs = counts.num_outputs > 0 ? num_outputs : 0,
          .num_short_runs = std::min({power_of_two(counts.num_short_runs), num_rows, limits.max_runs}),
          .num_split_rows = std::min(num_rows, max_short_rows(limits))};
}

// A context has a stack for every thread that the card can hold. The rest is bounded from an H100's figures.
DriverBytes driver_bytes(size_t num_resident_threads) {
  constexpr size_t kStackBytes = 1024;
  constexpr DriverBytes kFixedBytes{.device = size_t{304} << 20U, .host = size_t{112} << 20U};
  return {kFixedBytes.device + kStackBytes * num_resident_threads, kFixedBytes.host};
}

// The sizes depend on the device only through its multiprocessors.
template <typename Base>
class CudaSizes : public Base {
 public:
  [[nodiscard]] DType activation_type() const final { return DType::kF16; }
  [[nodiscard]] size_t matrix_bytes(const MatrixSpec& spec) const final {
    return PackedMatrix(spec, nullptr).num_bytes();
  }
  [[nodiscard]] size_t kv_page_bytes(const AttentionShape& shape) const final { return attention_page_bytes(shape); }
  [[nodiscard]] size_t delta_state_bytes(const DeltaNetShape& shape) const final { return delta_slot_bytes(shape); }

  [[nodiscard]] WorkspaceBytes workspace_bytes(const StepLimits& limits) const final {
    StepContext step{.limits = limits};
    Carver carver;
    carve_workspace(step, num_multiprocessors(), carver);
    return {carver.used_bytes(),
            Repacker::staging_bytes(limits.max_matrix_inputs) + Sampler::staging_bytes(limits) +
                kMaxQueuedSteps * plan_bytes(limits) + drafts_bytes(limits),
            driver_bytes(static_cast<size_t>(num_multiprocessors()) * threads_per_multiprocessor()),
            GraphCache::max_bytes(limits)};
  }

 private:
  [[nodiscard]] virtual int num_multiprocessors() const = 0;
  [[nodiscard]] virtual int threads_per_multiprocessor() const = 0;
};

class CudaSizer final : public CudaSizes<Sizer> {
 public:
  explicit CudaSizer(GpuFacts gpu) : gpu_(std::move(gpu)) {}

  [[nodiscard]] DeviceInfo info() const override { return {"cuda", gpu_.name, "cuda:" + std::to_string(gpu_.index)}; }

 private:
  [[nodiscard]] int num_multiprocessors() const override { return gpu_.num_multiprocessors; }
  [[nodiscard]] int threads_per_multiprocessor() const override { return gpu_.threads_per_multiprocessor; }

  GpuFacts gpu_;
};

class CudaBackend final : public CudaSizes<Backend>, public LastingState {
 public:
  explicit CudaBackend(int device_index)
      : device_index_(device_index), properties_(open_device(device_index)), queue_(properties_) {}

  // Queued kernels may still be using the page-locked buffers.
  ~CudaBackend() override { cudaStreamSynchronize(queue_.stream()); }

  [[nodiscard]] DeviceInfo info() const override {
    // The tensor cores' peak is quoted at this clock, below the highest that the card reports.
    constexpr double kMaxTensorHertz = 1.83e9;
    constexpr double kFlopsPerClock = 4096;
    const double memory_hertz = 1e3 * device_attribute(cudaDevAttrMemoryClockRate, device_index_);
    const double hertz = std::min(kMaxTensorHertz, 1e3 * device_attribute(cudaDevAttrClockRate, device_index_));
    return {"cuda", properties_.name, "cuda:" + std::to_string(device_index_),
            2 * memory_hertz * properties_.memoryBusWidth / 8,
            queue_.target().is_hopper ? kFlopsPerClock * hertz * properties_.multiProcessorCount : 0};
  }

  [[nodiscard]] std::optional<DeviceMemory> memory() const override {
    DeviceMemory memory;
    choose_device();
    check(cudaMemGetInfo(&memory.free_bytes, &memory.total_bytes), "reading the free memory");
    return memory;
  }

  [[nodiscard]] bool is_asynchronous() const override { return true; }

  [[nodiscard]] std::unique_ptr<Region> reserve(size_t max_bytes) override {
    return make_region(device_index_, max_bytes, queue_);
  }

  [[nodiscard]] std::vector<StateRange> lasting_ranges(const DeltaNetShape& shape) const override {
    return delta_lasting_ranges(shape);
  }

  void upload(void* destination, std::span<const std::byte> source) override {
    copy_and_wait(destination, source.data(), source.size(), cudaMemcpyHostToDevice);
  }

  void download(std::span<std::byte> destination, const void* source) override {
    copy_and_wait(destination.data(), source, destination.size(), cudaMemcpyDeviceToHost);
  }

  void copy(void* destination, const void* source, size_t num_bytes) override {
    choose_device();
    queue_.fence();
    check(cudaMemcpyAsync(destination, source, num_bytes, cudaMemcpyDeviceToDevice, queue_.stream()), "copying");
  }

  void prepare(const StepLimits& limits, std::byte* workspace) override {
    choose_device();
    queue_.synchronize();
    graphs_.reset(limits);
    step_ = {.queue = &queue_, .chain = &chain_, .tuning = Tuning::from_environment(), .limits = limits};
    Carver carver(workspace);
    carve_workspace(step_, properties_.multiProcessorCount, carver);
    repacker_.emplace(device_index_, limits.max_matrix_inputs, step_.scratch);
    sampler_.emplace(limits);
    drafts_ = make_pinned(drafts_bytes(limits));
    for (PlanStaging& staging : plan_stagings_) {
      staging.bytes = make_pinned(plan_bytes(limits));
      Carver host_carver(staging.bytes.get());
      staging.plan = carve_step_plan(limits, host_carver);
    }
  }

  [[nodiscard]] std::unique_ptr<Matrix> load_matrix(const MatrixSpec& spec, std::span<const HostRows> rows,
                                                    std::byte* storage) override {
    choose_device();
    queue_.synchronize();
    auto matrix = std::make_unique<PackedMatrix>(spec, storage);
    repacker_.value().load(*matrix, rows);
    return matrix;
  }

  void set_step(const StepLayout& layout) override {
    choose_device();
    PlanStaging& staging = plan_stagings_[num_steps_++ % plan_stagings_.size()];
    check(cudaEventSynchronize(staging.copied.get()), "running a step");
    const int attention_multiprocessors = std::max(1, num_multiprocessors() * step_.tuning.attention_percent / 100);
    write_step_plan(layout, step_.limits, attention_multiprocessors, queue_.target(), staging.plan);
    const auto* end = reinterpret_cast<const std::byte*>(staging.plan.pages + layout.pages.size());
    launch_copy(queue_, step_.plan.counts, staging.bytes.get(), end - staging.bytes.get());
    queue_.fence();  // kernels read the plan before they wait for their inputs
    check(cudaEventRecord(staging.copied.get(), queue_.stream()), "starting a step");

    const StepCounts& counts = *staging.plan.counts;
    is_drafting_ = layout.is_drafting;
    is_replayable_ = counts.num_long_runs == 0 && counts.num_rows <= kMaxGraphRows;
    step_.sizes = is_replayable_ ? graph_sizes(counts, step_.limits) : counts;
  }

  void replay(int key, const std::function<void()>& ops) override {
    if (!is_replayable_) {
      ops();
    } else if (queue_.is_profiling()) {
      queue_.run(queue_.record(ops));
    } else {
      graphs_.run(queue_, {key, step_.sizes.num_rows, step_.sizes.num_short_runs, step_.sizes.num_outputs}, ops);
    }
  }

  void embed(const Matrix& table, const Stream& stream) override {
    launch_embed(step_, table, stream.residual);
    const StreamAddend itself{.rows = stream.residual, .replaces = true};
    launch_norm(step_, stream, table.spec().num_inputs, only_adds(stream) ? StreamAddend{} : itself);
  }

  void normalize(const Stream& stream, int width) override { launch_norm(step_, stream, width); }

  void project(const Matrix& matrix, const float* bias, Activations input, Activations output) override {
    launch_product(step_, matrix, bias, input.data, step_.sizes.num_rows,
                   {output.data, padded_width(matrix.spec().num_outputs()), Epilogue::kStoreHalf});
  }

  void project_into_stream(const Matrix& matrix, const float* bias, Activations input, const Stream& stream) override {
    const int width = matrix.spec().num_outputs();
    if (!only_adds(stream)) {
      if (width > step_.limits.norm_branch_width) throw BackendError("the backend was not prepared for branch norms");
      auto* branch = reinterpret_cast<float*>(step_.scratch);
      launch_product(step_, matrix, bias, input.data, step_.sizes.num_rows, {branch, width, Epilogue::kStoreFloat});
      return launch_norm(step_, stream, width, {.rows = branch, .replaces = stream.replaces});
    }
    launch_product(step_, matrix, bias, input.data, step_.sizes.num_rows,
                   {stream.residual, width, stream.replaces ? Epilogue::kStoreFloat : Epilogue::kAddFloat});
    launch_norm(step_, stream, width);
  }

  void attention(const AttentionOp& op) override { launch_attention(step_, op); }

  void delta_net(const DeltaNetOp& op) override {
    launch_delta_decode(step_, op);
    launch_delta_prefill(step_, op);
  }

  void experts(const ExpertsOp& op) override { launch_experts(step_, op); }

  void project_logits(const Matrix& head, const float* bias, Activations input, float* logits) override {
    if (step_.sizes.num_outputs == 0) return;
    launch_gather(step_, input, head.spec().num_inputs, step_.sizes.num_outputs, {}, step_.scratch);
    launch_product(step_, head, bias, step_.scratch, step_.sizes.num_outputs,
                   {logits, head.spec().num_outputs(), Epilogue::kStoreFloat});
  }

  void cap_logits(float* logits, int num_tokens, float cap) override { launch_cap(step_, logits, num_tokens, cap); }
  void add_to_stream(const float* rows, const Stream& stream, int width) override {
    launch_norm(step_, stream, width, {.rows = rows});
  }
  void activate(const ActivateOp& op) override { launch_activate(step_, op); }
  void mix_layer_inputs(const LayerInputsOp& op) override { launch_layer_inputs(step_, op); }
  void layer_norm(const LayerNormOp& op) override { launch_layer_norm(step_, op); }
  void project_adapted(const AdaptedProductOp& op) override { launch_adapted_product(step_, op); }

  void pair_with_previous(const PairOp& op) override { launch_pair(step_, op); }
  void remember(const HiddenRows& hidden) override { launch_remember(step_, hidden); }
  void draft(const DraftOp& op) override { launch_draft(step_, op, reinterpret_cast<Draft*>(drafts_.get())); }

  [[nodiscard]] std::array<Draft, kMaxDrafts> read_drafts(int slot) override {
    if (is_drafting_ || num_steps_ == 0) {
      queue_.synchronize();
    } else {
      // The drafts were chosen before the current step began, which may go on running.
      const PlanStaging& staging = plan_stagings_[(num_steps_ - 1) % plan_stagings_.size()];
      check(cudaEventSynchronize(staging.copied.get()), "drafting");
    }
    std::array<Draft, kMaxDrafts> drafts;
    std::memcpy(drafts.data(), drafts_.get() + slot * sizeof(drafts), sizeof(drafts));
    return drafts;
  }

  void sample(float* logits, std::span<const SampleRequest> requests) override {
    sampler_.value().launch(step_, logits, requests);
  }

  [[nodiscard]] std::vector<SampleResult> collect() override { return sampler_.value().collect(); }

  [[nodiscard]] std::vector<KernelTime> profile(const std::function<void()>& work) override {
    choose_device();
    return queue_.profile(work);
  }

 private:
  [[nodiscard]] int num_multiprocessors() const override { return properties_.multiProcessorCount; }
  [[nodiscard]] int threads_per_multiprocessor() const override { return properties_.maxThreadsPerMultiProcessor; }

  // The choice belongs to the calling thread, and the backend may move between threads.
  void choose_device() const { check(cudaSetDevice(device_index_), "choosing the device"); }

  void copy_and_wait(void* destination, const void* source, size_t num_bytes, cudaMemcpyKind kind) {
    choose_device();
    queue_.fence();
    check(cudaMemcpyAsync(destination, source, num_bytes, kind, queue_.stream()), "copying");
    queue_.synchronize();
  }

  int device_index_;
  cudaDeviceProp properties_;
  Queue queue_;
  StepContext step_;
  Chain chain_{step_};
  std::optional<Repacker> repacker_;
  std::optional<Sampler> sampler_;
  PinnedBytes drafts_;
  std::array<PlanStaging, kMaxQueuedSteps> plan_stagings_;
  size_t num_steps_ = 0;
  bool is_replayable_ = false;
  bool is_drafting_ = false;
  GraphCache graphs_;
};

}  // namespace
}  // namespace outrider::kernels::cuda

extern "C" __attribute__((visibility("default"))) void outrider_make_cuda_backend(
    int device_index, std::unique_ptr<outrider::kernels::Backend>& backend) {
  backend = std::make_unique<outrider::kernels::cuda::CudaBackend>(device_index);
}

extern "C" __attribute__((visibility("default"))) void outrider_make_cuda_sizer(
    const outrider::kernels::GpuFacts& gpu, std::unique_ptr<outrider::kernels::Sizer>& sizer) {
  sizer = std::make_unique<outrider::kernels::cuda::CudaSizer>(gpu);
}

extern "C" __attribute__((visibility("default"))) void outrider_describe_cuda_build(OutriderCudaBuild& build) {
  build = {CUDART_VERSION, OUTRIDER_MACHINE_CODE, OUTRIDER_PTX};
}
