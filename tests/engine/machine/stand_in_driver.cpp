// Stands in for both libcuda.so.1 and libnvidia-ml.so.1.
#include <csignal>
#include <cstdint>
#include <cstdio>
#include <filesystem>
#include <fstream>
#include <map>

#include "tests/engine/machine/stand_in_settings.h"

namespace {

using namespace outrider::test::stand_in;

constexpr size_t kContextBytes = size_t{300} << 20U;
constexpr int kNvmlNotSupported = 3;

struct ProcessUse {
  uint32_t id = 0;
  uint64_t num_bytes = 0;
};

// The stand-in module keeps the file up to date.
ProcessUse read_use() {
  ProcessUse use;
  const bool is_listed = static_cast<bool>(std::ifstream(text("USE_FILE")) >> use.id >> use.num_bytes);
  return is_listed && kill(static_cast<pid_t>(use.id), 0) == 0 ? use : ProcessUse{};
}

void note(const char* event) { std::ofstream(text("EVENT_FILE"), std::ios::app) << event << ' ' << getpid() << '\n'; }

__attribute__((constructor)) void note_loading() { note("loaded"); }

}  // namespace

extern "C" {

int cuDriverGetVersion(int* version) {
  *version = number("CUDA_VERSION", 13000);
  return 0;
}

int cuInit(unsigned /*flags*/) {
  fail_if_asked("driver");
  const int error = std::filesystem::exists(text("READY_FILE")) ? 0 : number("INIT_ERROR", 0);
  note("init");
  return error;
}

int cuDeviceGetCount(int* count) {
  *count = number("NUM_GPUS", 1);
  return 0;
}

int cuDeviceGet(int* device, int index) {
  *device = index;
  return 0;
}

int cuDeviceGetName(char* name, int size, int /*device*/) { return std::snprintf(name, size, "Stand-in GPU") < 0; }
int cuDeviceGetPCIBusId(char* id, int size, int device) {
  return std::snprintf(id, size, "0000:%02x:00.0", device) < 0;
}

int cuDeviceGetAttribute(int* value, int attribute, int /*device*/) {
  const int capability = number("CAPABILITY", 90);
  const std::map<int, int> values{
      {16, 4}, {18, number("INTEGRATED", 0)}, {39, 2048}, {75, capability / 10}, {76, capability % 10}};
  *value = values.at(attribute);
  return 0;
}

int cuDeviceTotalMem_v2(size_t* num_bytes, int /*device*/) {
  *num_bytes = total_bytes();
  return 0;
}

int cuDevicePrimaryCtxRetain(void** /*context*/, int /*device*/) {
  note("context");
  return 0;
}

int cuCtxSetCurrent(void* /*context*/) { return 0; }

int cuMemGetInfo_v2(size_t* num_free_bytes, size_t* num_bytes) {
  *num_free_bytes = free_bytes() - kContextBytes;
  *num_bytes = total_bytes();
  return 0;
}

int nvmlInit_v2() { return number("NVML_ERROR", 0); }
int nvmlDeviceGetHandleByPciBusId_v2(const char* /*id*/, void** /*device*/) { return 0; }

int nvmlDeviceGetMemoryInfo(void* /*device*/, uint64_t* total_free_used) {
  if (number("INTEGRATED", 0) != 0) return kNvmlNotSupported;
  const size_t other_slices_bytes = (number("MIG_SLICES", 1) - 1) * total_bytes();
  total_free_used[0] = total_bytes() + other_slices_bytes;
  total_free_used[1] = free_bytes() + other_slices_bytes - read_use().num_bytes;
  total_free_used[2] = total_free_used[0] - total_free_used[1];
  return 0;
}

int nvmlDeviceGetComputeRunningProcesses_v2(void* /*device*/, unsigned* count, ProcessUse* processes) {
  processes[0] = read_use();
  *count = processes[0].id != 0 && number("HIDES_PROCESSES", 0) == 0 ? 1 : 0;
  return 0;
}

}  // extern "C"
