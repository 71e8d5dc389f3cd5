// A backend with memory of its own, set up for one case.
#pragma once

#include <string>

#include "kernels/backend.h"
#include "kernels/selftest/data.h"

namespace outrider::kernels::selftest {

// Rows of F32 or F16 values in a backend's memory.
struct Buffer {
  std::byte* data = nullptr;
  int width = 0;
  DType type = DType::kF32;

  [[nodiscard]] Activations activations() const { return {data}; }
  [[nodiscard]] float* floats() const { return reinterpret_cast<float*>(data); }
};

struct StreamBuffers {
  Buffer residual;
  Buffer normed;
  Stream stream;
  Buffer taps;  // if there is a tap: three side by side, of which the stream writes the second
};

inline constexpr float kEpsilon = 1e-6F;

// Whether a step's ops are called directly or inside Backend::replay.
enum class Launch : uint8_t { kDirect, kReplayed };

// Buffers start out as NaNs, and each allocation is followed by a guard that no op may write.
class Rig {
 public:
  explicit Rig(Backend& backend) : backend_(backend) {}

  [[nodiscard]] Backend& backend() const { return backend_; }
  [[nodiscard]] const StepLimits& limits() const { return limits_; }

  // Comes first. Limits that a case leaves at zero get small values.
  void prepare(StepLimits limits, Launch launch = Launch::kDirect);

  const Matrix& load(const RandomMatrix& matrix);
  const float* constants(std::span<const float> values);      // null if there are none
  const TokenId* token_ids(std::span<const TokenId> ids);     // likewise
  const std::byte* upload(std::span<const std::byte> bytes);  // likewise
  Buffer constant_rows(const Table& table);                   // as activations
  Buffer activation_buffer(int width);
  Buffer logits_buffer();
  StreamBuffers stream_buffers(std::span<const float> norm_weight, bool has_tap = false);
  PoolView pool(int num_items, size_t item_bytes);

  void write(const Buffer& buffer, const Table& table);
  void poison(const Buffer& buffer, int num_rows);
  Table read(const Buffer& buffer, int num_rows);

  void start_step(const StepLayout& layout, const std::function<void()>& ops, int replay_key = 0);
  // A whole step that has no output rows, or a drafter's pass.
  void run_step(const StepLayout& layout, const std::function<void()>& ops, int replay_key = 0);

  // The names of the allocations whose guards were written.
  std::vector<std::string> overrun_allocations();

 private:
  struct Guard {
    std::string name;
    std::byte* data;
  };

  std::byte* allocate(const std::string& name, size_t num_bytes);
  void add_guard(const std::string& name, std::byte* at);
  Buffer make_buffer(const std::string& name, int num_rows, int width, DType type);

  Backend& backend_;
  StepLimits limits_;
  Launch launch_ = Launch::kDirect;
  std::unique_ptr<Region> region_;
  size_t used_bytes_ = 0;
  std::vector<Guard> guards_;
  std::vector<std::unique_ptr<Matrix>> matrices_;
};

// New sequences of these lengths, in slots 0, 1, ..., with token 0 in every row.
StepLayout fresh_runs(const std::vector<int>& lengths);

}  // namespace outrider::kernels::selftest
