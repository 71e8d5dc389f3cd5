// The stream that all ops run on: launching, recording graphs, and timing kernels.
#pragma once

#include <functional>
#include <string>
#include <string_view>
#include <unordered_set>
#include <vector>

#include "kernels/backend.h"
#include "kernels/cuda/runtime.h"
#include "kernels/cuda/target.h"

namespace outrider::kernels::cuda {

struct LaunchShape {
  dim3 blocks;
  int num_threads = 0;
  int shared_bytes = 0;
};

// As in KernelTime.
struct KernelWork {
  double num_bytes = 0;
  double num_flops = 0;
};

class Queue {
 public:
  explicit Queue(const cudaDeviceProp& properties);

  [[nodiscard]] cudaStream_t stream() const { return stream_.get(); }
  [[nodiscard]] int num_multiprocessors() const { return num_multiprocessors_; }
  [[nodiscard]] Target target() const { return target_; }
  // Of one block. Code for an older card keeps to that card's, so that it runs here as it would there.
  [[nodiscard]] int max_shared_bytes() const { return max_shared_bytes_; }
  // Whether blocks that fit the card together may wait for any of the others.
  [[nodiscard]] bool lets_blocks_wait() const { return lets_blocks_wait_; }
  [[nodiscard]] size_t num_launches() const { return num_launches_; }

  // The kernel may start before the previous one ends; it must call wait_for_inputs with its second argument.
  template <typename Params>
  void launch(std::string_view name, void (*kernel)(Params, uint64_t*), const LaunchShape& shape,
              const Params& params) {
    launch_untyped(name, reinterpret_cast<const void*>(kernel), shape, &params);
  }

  // Holds a launch back until anything else is queued, so that later ops may still join it.
  void defer(std::function<void()> launch);
  [[nodiscard]] bool has_deferred() const { return deferred_ != nullptr; }
  void launch_deferred();

  // The next kernel starts only when everything before it has ended.
  void fence();
  void synchronize();

  // Records what `ops` launches, without running it.
  [[nodiscard]] OwnedGraph record(const std::function<void()>& ops);
  void run(const OwnedGraph& graph);

  // A kernel's time runs from when its inputs were ready until the next one's were, so the times add up to the whole
  // even though launches overlap. Graphs recorded earlier are not timed.
  [[nodiscard]] std::vector<KernelTime> profile(const std::function<void()>& work);
  [[nodiscard]] bool is_profiling() const { return stamps_ != nullptr; }
  // For the profile of the next launch.
  void note_work(KernelWork work) { next_work_ = work; }
  // The next launch stands for all of these, and has a stamp for each.
  void note_phases(std::vector<KernelTime> phases) { next_phases_ = std::move(phases); }

 private:
  void launch_untyped(std::string_view name, const void* kernel, const LaunchShape& shape, const void* params);
  void configure(const void* kernel);

  OwnedStream stream_;
  int num_multiprocessors_;
  int max_shared_bytes_;
  Target target_;
  bool lets_blocks_wait_ = false;
  size_t num_launches_ = 0;
  bool may_overlap_ = false;
  std::unordered_set<const void*> configured_;
  Owner<uint64_t*, cudaFree> stamps_;
  std::vector<KernelTime> stamped_;  // nameless for a stamp that only ends the previous kernel's time
  KernelWork next_work_;
  std::vector<KernelTime> next_phases_;
  std::function<void()> deferred_;
};

}  // namespace outrider::kernels::cuda
