// Machines for tests: the reference backend as the CPU, and perhaps a FakeGpu.
#pragma once

#include <functional>
#include <memory>

#include "engine/hardware.h"

namespace outrider::testing {

struct FakeMachine {
  bool has_gpu = true;
  bool is_asynchronous = true;
  bool is_unified = false;  // the one pool then has the host's budget
  size_t host_bytes = size_t{64} << 30U;
  size_t gpu_bytes = size_t{80} << 30U;
  std::function<std::unique_ptr<kernels::Backend>()> open_gpu;  // empty for a plain FakeGpu

  engine::Hardware operator()(const config::EngineSettings& settings) const;
};

}  // namespace outrider::testing
