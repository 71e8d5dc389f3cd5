// What the CUDA module exports. The module and the program come from one build, so they may share C++ types.
#pragma once

#include <memory>

#include "kernels/backend.h"
#include "kernels/gpu.h"

// Throws BackendError.
extern "C" void outrider_make_cuda_backend(int device_index, std::unique_ptr<outrider::kernels::Backend>& backend);

// The other two never call the driver.
extern "C" void outrider_make_cuda_sizer(const outrider::kernels::GpuFacts& gpu,
                                         std::unique_ptr<outrider::kernels::Sizer>& sizer);

struct OutriderCudaBuild {
  int toolkit_version = 0;             // 1000 * major + 10 * minor, as CUDA writes it
  const char* machine_code = nullptr;  // "75 80 90a"
  const char* ptx = nullptr;           // "80"
};

extern "C" void outrider_describe_cuda_build(OutriderCudaBuild& build);
