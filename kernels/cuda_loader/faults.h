// What to tell the operator about a GPU that cannot be used.
#pragma once

#include <string>
#include <vector>

#include "kernels/cuda_loader/child.h"
#include "kernels/cuda_loader/probe.h"

namespace outrider::kernels {

GpuFault no_driver_fault(const std::string& load_error);
GpuFault broken_driver_fault(const std::string& cause);
GpuFault driver_error_fault(const std::string& function, int error);
GpuFault no_such_gpu_fault(int index, int num_gpus);
// For when there is none, or none loads.
GpuFault no_module_fault(const std::vector<CudaModule>& modules);
// For when suitable_modules leaves none.
GpuFault unsuited_fault(const std::vector<CudaModule>& modules, int cuda_version, const GpuFacts& gpu);
GpuFault kernel_fault(const CudaModule& module, const std::string& message);
GpuFault unfinished_fault(const ChildOutcome& outcome, const std::string& activity);

std::string cuda_version_text(int version);   // "13.0"
std::string capability_text(int capability);  // "9.0"
std::string describe_driver(const DriverFacts& driver);
std::string describe_module(const CudaModule& module);
// The cause, the versions found and the remedy, in one line. The probe must have a fault.
std::string explain_fault(const GpuProbe& probe);

}  // namespace outrider::kernels
