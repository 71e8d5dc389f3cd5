#include "kernels/cuda_loader/probe_child.h"

#include <unistd.h>

#include <algorithm>
#include <array>
#include <cstdlib>
#include <iomanip>
#include <sstream>

#include "kernels/cuda_loader/child.h"
#include "kernels/cuda_loader/faults.h"
#include "kernels/cuda_loader/module.h"
#include "kernels/cuda_loader/nvml.h"
#include "kernels/cuda_loader/shared_library.h"

namespace outrider::kernels {
namespace {

constexpr std::string_view kProbeCommand = "probe-gpu-for-parent";

// A report is a series of records, each a name and its values. Text is quoted, as a path is by itself.
template <typename... Values>
void send(const char* record, const Values&... values) {
  std::ostringstream line;
  line << record;
  ((line << ' ' << values), ...);
  report_to_parent(line.str() + '\n');
}

void begin(const std::string& activity) { send("activity", std::quoted(activity)); }

// Ends the probe.
struct ProbeFailure {
  GpuFault fault;
};

// The few functions of cuda.h that a probe needs. Each returns 0 or an error's number, and a device is an int.
class CudaDriver {
 public:
  enum Attribute : int {
    kNumMultiprocessors = 16,
    kIsIntegrated = 18,
    kThreadsPerMultiprocessor = 39,
    kCapabilityMajor = 75,
    kCapabilityMinor = 76
  };

  [[nodiscard]] std::string path() const { return library_.path(); }

  // The arguments must have exactly the types that the function takes.
  template <typename... Arguments>
  int attempt(const char* name, Arguments... arguments) const {
    return library_.function<int(Arguments...)>(name)(arguments...);
  }

  template <typename... Arguments>
  void call(const char* name, Arguments... arguments) const {
    const int error = attempt(name, arguments...);
    if (error != 0) throw ProbeFailure{driver_error_fault(name, error)};
  }

  [[nodiscard]] int attribute(Attribute which, int device) const {
    int value = 0;
    call("cuDeviceGetAttribute", &value, static_cast<int>(which), device);
    return value;
  }

  // Empty if the device has none.
  [[nodiscard]] std::string text(const char* name, int device) const {
    std::array<char, 256> letters{};
    attempt(name, letters.data(), static_cast<int>(letters.size() - 1), device);
    return letters.data();
  }

 private:
  SharedLibrary library_{"libcuda.so.1"};
};

std::vector<CudaModule> report_modules() {
  std::vector<CudaModule> modules;
  for (const std::filesystem::path& path : find_modules()) {
    begin("loading " + path.string());
    const CudaModule& module = modules.emplace_back(read_module(path));
    send("module", module.path, module.toolkit_version, std::quoted(module.machine_code), std::quoted(module.ptx),
         std::quoted(module.load_error), module.is_of_another_build);
  }
  return modules;
}

CudaDriver load_driver() {
  begin("loading the driver's library");
  try {
    return {};
  } catch (const BackendError& error) {
    throw ProbeFailure{no_driver_fault(error.what())};
  }
}

// NVML is quicker than a context, and counts none of ours. It is of no use for a MIG slice, which it does not see.
size_t read_free_bytes(const CudaDriver& driver, int device, const std::string& pci_bus_id, size_t total_bytes) {
  begin("reading the GPU's free memory");
  try {
    const std::optional<DeviceMemory> memory = NvmlDevice(pci_bus_id).memory();
    if (memory && memory->total_bytes < total_bytes + total_bytes / 4) return std::min(memory->free_bytes, total_bytes);
  } catch (const BackendError&) {  // containers often lack the library
  }
  void* context = nullptr;
  size_t free_bytes = 0;
  driver.call("cuDevicePrimaryCtxRetain", &context, device);
  driver.call("cuCtxSetCurrent", context);
  driver.call("cuMemGetInfo_v2", &free_bytes, &total_bytes);
  return free_bytes;
}

GpuFacts report_gpu(const CudaDriver& driver, int index) {
  using enum CudaDriver::Attribute;
  int device = 0;
  driver.call("cuDeviceGet", &device, index);
  GpuFacts gpu{
      .index = index,
      .name = driver.text("cuDeviceGetName", device),
      .capability = 10 * driver.attribute(kCapabilityMajor, device) + driver.attribute(kCapabilityMinor, device),
      .num_multiprocessors = driver.attribute(kNumMultiprocessors, device),
      .threads_per_multiprocessor = driver.attribute(kThreadsPerMultiprocessor, device),
      .is_integrated = driver.attribute(kIsIntegrated, device) != 0};
  driver.call("cuDeviceTotalMem_v2", &gpu.total_bytes, device);
  const std::string pci_bus_id = driver.text("cuDeviceGetPCIBusId", device);
  send("gpu", gpu.index, std::quoted(gpu.name), gpu.capability, gpu.num_multiprocessors, gpu.threads_per_multiprocessor,
       gpu.is_integrated, gpu.total_bytes, std::quoted(pci_bus_id));
  if (!gpu.is_integrated) send("free", read_free_bytes(driver, device, pci_bus_id, gpu.total_bytes));
  return gpu;
}

// Making a backend launches a kernel and waits for it.
void run_kernel(const CudaModule& module, int index) {
  begin("running a kernel of " + module.path.filename().string());
  try {
    std::unique_ptr<Backend> backend;
    open_module(module.path)
        .function<decltype(outrider_make_cuda_backend)>("outrider_make_cuda_backend")(index, backend);
  } catch (const std::exception& error) {
    throw ProbeFailure{kernel_fault(module, error.what())};
  }
}

void probe_here(int index, bool runs_kernel, size_t num_failed_modules) {
  const std::vector<CudaModule> modules = report_modules();
  const CudaDriver driver = load_driver();
  int cuda_version = 0;
  driver.attempt("cuDriverGetVersion", &cuda_version);
  send("driver", std::quoted(driver.path()), cuda_version);

  begin("starting the driver");
  int num_gpus = 0;
  driver.call("cuInit", 0U);
  driver.call("cuDeviceGetCount", &num_gpus);
  send("count", num_gpus);
  if (index < 0 || index >= num_gpus) throw ProbeFailure{no_such_gpu_fault(index, num_gpus)};
  const GpuFacts gpu = report_gpu(driver, index);

  const std::vector<CudaModule> suitable = suitable_modules(modules, cuda_version, gpu.capability);
  if (num_failed_modules >= suitable.size()) throw ProbeFailure{unsuited_fault(modules, cuda_version, gpu)};
  send("chosen", suitable[num_failed_modules].path);
  if (runs_kernel) run_kernel(suitable[num_failed_modules], index);
}

void send_fault(const GpuFault& fault) {
  send("fault", std::quoted(fault.cause), std::quoted(fault.remedy), fault.may_pass);
}

// glibc passes main's arguments to constructors. Taking over here lets every program that can open a GPU probe one.
__attribute__((constructor)) void probe_if_asked(int argc, char** argv) {
  if (argc != 5 || argv[1] != kProbeCommand) return;
  end_with_parent();
  try {
    probe_here(std::atoi(argv[2]), std::atoi(argv[3]) != 0, std::atoi(argv[4]));
  } catch (const ProbeFailure& failure) {
    send_fault(failure.fault);
  } catch (const std::exception& error) {
    send_fault(broken_driver_fault(error.what()));
  }
  send("complete");
  _exit(EXIT_SUCCESS);
}

}  // namespace

std::vector<std::string> probe_arguments(const ProbeOptions& options, int num_failed_modules) {
  return {std::string(kProbeCommand), std::to_string(options.gpu_index), options.runs_kernel ? "1" : "0",
          std::to_string(num_failed_modules)};
}

ProbeReport parse_probe_report(const std::string& text) {
  ProbeReport report;
  GpuProbe& probe = report.probe;
  std::istringstream in(text);
  for (std::string record; in >> record;) {
    if (record == "activity") {
      in >> std::quoted(report.activity);
    } else if (record == "module") {
      CudaModule& module = probe.modules.emplace_back();
      in >> module.path >> module.toolkit_version >> std::quoted(module.machine_code) >> std::quoted(module.ptx) >>
          std::quoted(module.load_error) >> module.is_of_another_build;
    } else if (record == "driver") {
      in >> std::quoted(probe.driver.library_path) >> probe.driver.cuda_version;
    } else if (record == "count") {
      in >> probe.num_gpus;
    } else if (record == "gpu") {
      GpuFacts& gpu = probe.gpu.emplace();
      in >> gpu.index >> std::quoted(gpu.name) >> gpu.capability >> gpu.num_multiprocessors >>
          gpu.threads_per_multiprocessor >> gpu.is_integrated >> gpu.total_bytes >> std::quoted(probe.pci_bus_id);
    } else if (record == "free") {
      in >> probe.gpu.value().free_bytes;
    } else if (record == "chosen") {
      in >> probe.module;
    } else if (record == "fault") {
      GpuFault& fault = probe.fault.emplace();
      in >> std::quoted(fault.cause) >> std::quoted(fault.remedy) >> fault.may_pass;
    } else {
      report.is_complete = record == "complete";
    }
  }
  return report;
}

}  // namespace outrider::kernels
