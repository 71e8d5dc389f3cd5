// The machine's pools of memory, and what we may take of each.
#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>
#include <stdexcept>
#include <string>
#include <vector>

#include "config/engine_settings.h"
#include "kernels/gpu.h"

namespace outrider::engine {

// The settings cannot be met. The message gives the cause and the remedy.
class SettingsError : public std::runtime_error {
 public:
  using std::runtime_error::runtime_error;
};

struct Pool {
  std::string name;  // "host", "cuda:N" or "unified"
  size_t total_bytes = 0;
  size_t reserve_bytes = 0;  // left to others
  size_t budget_bytes = 0;   // for this whole process, counting what it holds already
  std::string limited_by;    // "MemAvailable", "the cgroup's limit", "the GPU's free memory", or a flag
};

struct Machine {
  std::vector<Pool> pools;               // the host's memory is in the first, and the GPU's in the last
  std::optional<kernels::GpuFacts> gpu;  // the one to use; empty for -ngl 0
  std::string no_gpu_cause;              // with the versions found and the remedy; empty for -ngl 0, or with a GPU
};

enum class GpuCheck : uint8_t {
  kAsk,  // only asks the driver, which is quick. With --assume-device it describes that machine instead
  kRun,  // a GPU counts only if a kernel has run on it in a child process; --assume-device only lowers budgets
};

// With -ngl 0 it never touches CUDA. If -ngl asks for layers and no GPU is usable, it throws SettingsError: with kRun,
// after waiting for the driver.
Machine describe_machine(const config::EngineSettings& settings, GpuCheck check);

// What this process holds of the host's memory, as the system counts it.
size_t resident_bytes();

}  // namespace outrider::engine
