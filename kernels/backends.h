// The ways to get a backend.
#pragma once

#include <memory>
#include <string>
#include <vector>

#include "kernels/backend.h"
#include "kernels/gpu.h"

namespace outrider::kernels {

// Slow scalar FP32 code: the definition of each op.
std::unique_ptr<Backend> make_reference_backend();

// The instruction sets that this processor runs and this build has kernels for, best first.
std::vector<std::string> cpu_instruction_sets();

// 0 threads means one for each physical core that the process may use; an empty instruction set means the best.
std::unique_ptr<Backend> make_cpu_backend(int num_threads, const std::string& instruction_set = {});

// Loads the CUDA module that has run a kernel on the device in a child process, trying that first if nothing has yet.
// Throws BackendError with the cause, the versions found and the remedy.
std::unique_ptr<Backend> make_cuda_backend(int device_index);

// The sizes that a CUDA backend on this GPU would give. It needs the module, but no driver. Throws BackendError.
std::unique_ptr<Sizer> make_cuda_sizer(const GpuFacts& gpu);

}  // namespace outrider::kernels
