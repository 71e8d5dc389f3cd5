#include "kernels/cuda/queue.h"

#include <algorithm>
#include <map>
#include <utility>

#include "kernels/cuda/device/instructions.cuh"

namespace outrider::kernels::cuda {
namespace {

constexpr size_t kMaxStamps = 1 << 17;
constexpr size_t kStampBytes = kMaxStamps * kStampWords * sizeof(uint64_t);

__global__ void stamp_kernel(int /*unused*/, uint64_t* stamp) { wait_for_inputs(stamp); }

__global__ void target_kernel(Target* result, uint64_t* /*stamp*/) { *result = target(); }

// Under MPS, another process can keep some of a kernel's blocks from starting while the rest wait for them. A driver
// that can say whether MPS is on also takes a kernel's parameters of more than 4 KiB.
bool driver_gives_whole_card() {
  int version = 0;
  check(cudaDriverGetVersion(&version), "reading the driver's version");
  if (version < 12030) return false;
  int device = 0;
  int is_shared = 0;
  check(cudaGetDevice(&device), "reading the device's properties");
  check(cudaDeviceGetAttribute(&is_shared, cudaDevAttrMpsEnabled, device), "reading the device's properties");
  return is_shared == 0;
}

}  // namespace

Queue::Queue(const cudaDeviceProp& properties)
    : stream_(make_stream()),
      num_multiprocessors_(properties.multiProcessorCount),
      max_shared_bytes_(static_cast<int>(properties.sharedMemPerBlockOptin)) {
  // Modules load lazily, so only a launch shows whether this build has code for the card, and which.
  const PinnedBytes answer = make_pinned(sizeof(Target));
  auto* running = reinterpret_cast<Target*>(answer.get());
  launch({}, target_kernel, {1, 1}, running);
  synchronize();
  target_ = *running;
  max_shared_bytes_ = std::min(max_shared_bytes_, target_.usual_shared_bytes());
  lets_blocks_wait_ = target_.is_hopper && driver_gives_whole_card();
}

void Queue::configure(const void* kernel) {
  if (!configured_.insert(kernel).second) return;
  cudaFuncAttributes attributes{};
  check(cudaFuncGetAttributes(&attributes, kernel), "loading a kernel");
  check(cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize,
                             max_shared_bytes_ - static_cast<int>(attributes.sharedSizeBytes)),
        "raising a kernel's shared memory");
  // Kernels share a multiprocessor only if they agree on how it divides its memory between L1 and shared.
  check(cudaFuncSetAttribute(kernel, cudaFuncAttributePreferredSharedMemoryCarveout, cudaSharedmemCarveoutMaxShared),
        "configuring a kernel");
}

void Queue::launch_untyped(std::string_view name, const void* kernel, const LaunchShape& shape, const void* params) {
  const KernelWork work = std::exchange(next_work_, {});
  std::vector<KernelTime> phases = std::exchange(next_phases_, {});
  if (phases.empty() && is_profiling()) {
    phases.push_back({.name = std::string(name), .num_bytes = work.num_bytes, .num_flops = work.num_flops});
  }
  launch_deferred();
  configure(kernel);
  uint64_t* stamp = nullptr;
  if (is_profiling() && stamped_.size() + phases.size() <= kMaxStamps) {
    stamp = stamps_.get() + kStampWords * stamped_.size();
    stamped_.insert(stamped_.end(), phases.begin(), phases.end());
  }
  cudaLaunchAttribute attribute{};
  attribute.id = cudaLaunchAttributeProgrammaticStreamSerialization;
  attribute.val.programmaticStreamSerializationAllowed = 1;
  const cudaLaunchConfig_t config{.gridDim = shape.blocks,
                                  .blockDim = dim3(shape.num_threads),
                                  .dynamicSmemBytes = static_cast<size_t>(shape.shared_bytes),
                                  .stream = stream(),
                                  .attrs = &attribute,
                                  .numAttrs = may_overlap_ && target_.overlaps_launches() ? 1U : 0U};
  void* arguments[] = {const_cast<void*>(params), &stamp};
  const cudaError_t status = cudaLaunchKernelExC(&config, kernel, arguments);
  if (status != cudaSuccess) check(status, ("launching the kernel " + std::string(name)).c_str());
  may_overlap_ = true;
  num_launches_ += std::max<size_t>(1, phases.size());
}

void Queue::defer(std::function<void()> launch) {
  launch_deferred();
  deferred_ = std::move(launch);
}

void Queue::launch_deferred() {
  if (deferred_) std::exchange(deferred_, nullptr)();
}

void Queue::fence() {
  launch_deferred();
  if (is_profiling() && may_overlap_) launch({}, stamp_kernel, {1, 1}, 0);
  may_overlap_ = false;
}

void Queue::synchronize() {
  fence();
  check(cudaStreamSynchronize(stream()), "running queued work");
}

OwnedGraph Queue::record(const std::function<void()>& ops) {
  fence();
  check(cudaStreamBeginCapture(stream(), cudaStreamCaptureModeRelaxed), "starting a graph");
  cudaGraph_t captured = nullptr;
  try {
    ops();
    fence();
  } catch (...) {
    deferred_ = nullptr;
    if (cudaStreamEndCapture(stream(), &captured) == cudaSuccess) cudaGraphDestroy(captured);
    throw;
  }
  check(cudaStreamEndCapture(stream(), &captured), "ending a graph");
  const Owner<cudaGraph_t, cudaGraphDestroy> owner(captured);
  cudaGraphExec_t graph = nullptr;
  check(cudaGraphInstantiate(&graph, captured), "instantiating a graph");
  return OwnedGraph(graph);
}

void Queue::run(const OwnedGraph& graph) {
  fence();
  check(cudaGraphLaunch(graph.get(), stream()), "launching a graph");
}

std::vector<KernelTime> Queue::profile(const std::function<void()>& work) {
  synchronize();
  uint64_t* device_stamps = nullptr;
  check(cudaMalloc(&device_stamps, kStampBytes), "allocating the profiler's buffer");
  stamps_.reset(device_stamps);
  check(cudaMemsetAsync(device_stamps, 0, kStampBytes, stream()), "clearing the profiler's buffer");
  stamped_.clear();
  try {
    work();
    synchronize();
  } catch (...) {
    stamps_.reset();
    throw;
  }
  const auto owner = std::move(stamps_);
  std::vector<uint64_t> stamps(kStampWords * stamped_.size());
  check(cudaMemcpy(stamps.data(), device_stamps, stamps.size() * sizeof(uint64_t), cudaMemcpyDeviceToHost),
        "reading the profile");

  std::map<std::string, KernelTime> by_name;
  const auto seconds_between = [](uint64_t from, uint64_t to) { return static_cast<int64_t>(to - from) * 1e-9; };
  for (size_t i = 0; i + 1 < stamped_.size(); ++i) {
    if (stamped_[i].name.empty()) continue;
    const uint64_t end = stamps[kStampWords * i + 1];
    const uint64_t next_start = stamps[kStampWords * (i + 1)];
    KernelTime& time = by_name[stamped_[i].name];
    time.name = stamped_[i].name;
    time.num_launches += 1;
    time.seconds += seconds_between(stamps[kStampWords * i], next_start);
    if (end != 0) time.idle_seconds += seconds_between(end, next_start);
    time.num_bytes += stamped_[i].num_bytes;
    time.num_flops += stamped_[i].num_flops;
  }
  std::vector<KernelTime> times;
  for (auto& [name, time] : by_name) times.push_back(std::move(time));
  std::ranges::sort(times, std::greater{}, &KernelTime::seconds);
  return times;
}

}  // namespace outrider::kernels::cuda
