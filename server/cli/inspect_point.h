// One point of `inspect measure`: a child process that goes to its peak, and what the system saw of it.
#pragma once

#include <chrono>
#include <cstdint>
#include <map>
#include <optional>
#include <string>
#include <vector>

#include "kernels/cuda_loader/nvml.h"
#include "server/cli/inspect.h"

namespace outrider::cli {

struct PoolMeasurement {
  std::string name;
  size_t planned_bytes = 0;
  size_t measured_bytes = 0;
  std::map<std::string, size_t> planned_by_purpose;

  [[nodiscard]] bool is_under() const { return planned_bytes < measured_bytes; }
  // "under", "ok", or "loose" for a plan that is over by more than both 2% and 256 MiB.
  [[nodiscard]] const char* verdict() const;
};

struct PointResult {
  enum class Status : uint8_t { kMeasured, kSkipped, kFailed };

  int num_gpu_layers = 0;
  int context_tokens = 0;
  Status status = Status::kMeasured;
  std::string cause;  // of a skip or a failure
  double seconds = 0;
  std::vector<PoolMeasurement> pools;
  std::map<std::string, size_t> readings;  // in bytes, by gauge; a gauge that this system lacks is absent
  std::string log;                         // the child's
};

// The child's side. It does not return once it has reported.
[[noreturn]] void run_point_here(const InspectSettings& settings);

// The parent's side.
class PointMeter {
 public:
  PointMeter(const engine::Machine& machine, std::chrono::seconds time_limit);

  // Runs this program with arguments that lead it to run_point_here, and fills in all of `result` that it learns.
  void measure(const std::vector<std::string>& arguments, PointResult& result) const;

 private:
  struct Baseline {
    size_t device_free_bytes = 0;
    size_t host_available_bytes = 0;
  };

  [[nodiscard]] Baseline take_baseline() const;
  void sample(pid_t child, const Baseline& baseline, PointResult& result) const;
  void read_report(const std::string& report, PointResult& result) const;
  [[nodiscard]] size_t measured_bytes(const std::string& pool, const PointResult& result) const;

  std::optional<kernels::GpuFacts> gpu_;
  std::chrono::seconds time_limit_;
  std::optional<kernels::NvmlDevice> nvml_;
};

std::string to_json(const std::vector<PointResult>& points);

}  // namespace outrider::cli
