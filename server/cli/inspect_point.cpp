#include "server/cli/inspect_point.h"

#include <spdlog/spdlog.h>
#include <unistd.h>

#include <algorithm>
#include <cstdlib>
#include <iomanip>
#include <sstream>
#include <thread>

#include "engine/concat.h"
#include "engine/loaded_model.h"
#include "engine/machine/host_memory.h"
#include "engine/machine/system_files.h"
#include "kernels/cuda_loader/child.h"
#include "server/api/service.h"
#include "speculative/drafters.h"
#include "speculative/policy_setup.h"

namespace outrider::cli {
namespace {

using engine::less_or_zero;
using std::chrono::steady_clock;

// The gauges. The child reads the first four itself, and the parent samples the rest from outside.
constexpr const char* kHighWater = "host_high_water";  // VmHWM
constexpr const char* kAfterLoading = "host_after_loading";
constexpr const char* kHostAtEnd = "host_at_end";
constexpr const char* kDeviceAtEnd = "device_at_end";  // by CUDA's own count of free memory
constexpr const char* kHostSampled = "host_sampled";
constexpr const char* kDeviceSampled = "device_sampled";  // the whole card's use, above the baseline
constexpr const char* kProcessSampled = "device_of_process";
constexpr const char* kAvailableDrop = "available_drop";  // of MemAvailable, on integrated parts

constexpr std::chrono::milliseconds kSampleInterval{5};
constexpr std::chrono::milliseconds kTimeAtPeak{250};  // for the parent to see it
constexpr std::chrono::seconds kTimeToSettle{3};

// A report is a series of records, each a name and its values.
template <typename... Values>
void report_record(const Values&... values) {
  kernels::report_to_parent((engine::concat(values, ' ') + ...) + '\n');
}

void report_stage(const char* stage) { report_record("stage", std::quoted(stage)); }

void report_forecast(const engine::Forecast& forecast) {
  report_record("choice", forecast.num_gpu_layers, forecast.context_tokens);
  for (const engine::PoolForecast& pool : forecast.pools) {
    report_record("pool", pool.pool.name, pool.planned_bytes);
    for (const engine::MemoryUse& use : pool.uses) report_record("use", std::quoted(use.purpose), use.num_bytes);
  }
}

void report_peak(const kernels::Backend& backend) {
  report_record("reading", kHostAtEnd, engine::resident_bytes());
  if (const auto high_water = engine::SizeTable("/proc/self/status").find("VmHWM")) {
    report_record("reading", kHighWater, *high_water);
  }
  if (const auto memory = backend.memory()) report_record("free", memory->free_bytes);
}

void raise_reading(PointResult& result, const std::string& gauge, size_t num_bytes) {
  result.readings[gauge] = std::max(result.readings[gauge], num_bytes);
}

size_t highest_reading(const PointResult& result, std::initializer_list<const char*> gauges) {
  size_t highest = 0;
  for (const char* gauge : gauges) {
    if (result.readings.contains(gauge)) highest = std::max(highest, result.readings.at(gauge));
  }
  return highest;
}

size_t host_available_bytes() { return engine::read_host_memory("/").supplies.front().available_bytes; }

}  // namespace

const char* PoolMeasurement::verdict() const {
  if (is_under()) return "under";
  return planned_bytes - measured_bytes > std::max(measured_bytes / 50, 256 * config::kMebibyte) ? "loose" : "ok";
}

// All that serve starts but the listener, which would take the real server's port.
void run_point_here(const InspectSettings& settings) {
  kernels::end_with_parent();
  report_stage("loading the model");
  const auto model = engine::load_model(settings.engine, {.find_drafter = speculative::find_drafter});
  report_forecast(engine::forecast_of(*model));
  report_record("reading", kAfterLoading, engine::resident_bytes());
  report_stage("warming up the drafter");
  engine::Drafting drafting = speculative::prepare_drafting(*model, settings.engine.draft);
  report_stage("filling the pools and running a step");
  engine::fill_and_step(*model);
  report_peak(*model->backend);
  report_stage("starting the engine and the routes");
  const auto running = engine::start_engine(model, {}, std::move(drafting));
  const server::api::Service service(*running, settings.engine, settings.server);
  std::this_thread::sleep_for(kTimeAtPeak);
  report_peak(*model->backend);
  report_record("done");
  _exit(EXIT_SUCCESS);  // the system frees it all sooner than destructors would
}

PointMeter::PointMeter(const engine::Machine& machine, std::chrono::seconds time_limit)
    : gpu_(machine.gpu), time_limit_(time_limit) {
  if (!gpu_) return;
  try {
    nvml_.emplace(kernels::passed_probe(gpu_->index).value().pci_bus_id);
    static_cast<void>(nvml_->memory());  // so that a missing function shows now
    static_cast<void>(nvml_->process_bytes(getpid()));
  } catch (const kernels::BackendError& error) {
    nvml_.reset();
    spdlog::warn("the GPU cannot be sampled from outside, so a peak during loading may be missed: {}", error.what());
  }
}

// The driver can take a moment to get back the memory of the process before.
PointMeter::Baseline PointMeter::take_baseline() const {
  constexpr size_t kSlackBytes = 8 * config::kMebibyte;
  Baseline baseline;
  const auto deadline = steady_clock::now() + kTimeToSettle;
  while (const auto memory = nvml_ ? nvml_->memory() : std::nullopt) {
    baseline.device_free_bytes = memory->free_bytes;
    if (memory->free_bytes + kSlackBytes >= gpu_->free_bytes) break;
    if (steady_clock::now() >= deadline) {
      spdlog::warn("others have taken {} MiB of the GPU since the sweep began, so its figures may be off",
                   mebibyte_text(gpu_->free_bytes - memory->free_bytes));
      break;
    }
    std::this_thread::sleep_for(kSampleInterval);
  }
  baseline.host_available_bytes = host_available_bytes();
  return baseline;
}

void PointMeter::sample(pid_t child, const Baseline& baseline, PointResult& result) const {
  raise_reading(result, kHostSampled, engine::resident_bytes_of(std::to_string(child)));
  if (gpu_ && gpu_->is_integrated) {
    raise_reading(result, kAvailableDrop, less_or_zero(baseline.host_available_bytes, host_available_bytes()));
  }
  if (!nvml_) return;
  if (const auto memory = nvml_->memory(); memory && !gpu_->is_integrated) {
    raise_reading(result, kDeviceSampled, less_or_zero(baseline.device_free_bytes, memory->free_bytes));
  }
  if (const auto num_bytes = nvml_->process_bytes(child)) raise_reading(result, kProcessSampled, *num_bytes);
}

// Leaves in `cause` what the child was doing when it ended, which is nothing if it was done.
void PointMeter::read_report(const std::string& report, PointResult& result) const {
  result.cause = "starting";
  std::istringstream in(report);
  for (std::string record; in >> record;) {
    std::string name;
    size_t num_bytes = 0;
    if (record == "stage") {
      in >> std::quoted(result.cause);
    } else if (record == "choice") {
      in >> result.num_gpu_layers >> result.context_tokens;
    } else if (record == "pool" && in >> name >> num_bytes) {
      result.pools.push_back({name, num_bytes});
    } else if (record == "use" && in >> std::quoted(name) >> num_bytes) {
      result.pools.back().planned_by_purpose[name] += num_bytes;
    } else if (record == "reading" && in >> name >> num_bytes) {
      raise_reading(result, name, num_bytes);
    } else if (record == "free" && in >> num_bytes && gpu_ && !gpu_->is_integrated) {
      raise_reading(result, kDeviceAtEnd, less_or_zero(gpu_->free_bytes, num_bytes));
    } else if (record == "done") {
      result.cause.clear();
    }
  }
}

// Where gauges disagree, the highest counts.
size_t PointMeter::measured_bytes(const std::string& pool, const PointResult& result) const {
  const size_t host_bytes = highest_reading(result, {kHighWater, kHostSampled, kAfterLoading, kHostAtEnd});
  const size_t device_bytes = highest_reading(result, {kDeviceSampled, kProcessSampled, kDeviceAtEnd});
  if (pool == "unified") return std::max(host_bytes + device_bytes, highest_reading(result, {kAvailableDrop}));
  return pool == "host" ? host_bytes : device_bytes;
}

void PointMeter::measure(const std::vector<std::string>& arguments, PointResult& result) const {
  const Baseline baseline = take_baseline();
  const auto start = steady_clock::now();
  auto next_sample = start;
  const kernels::ChildOutcome outcome = kernels::run_child(arguments, time_limit_, [&](pid_t child) {
    if (steady_clock::now() < next_sample) return;
    sample(child, baseline, result);
    next_sample = steady_clock::now() + kSampleInterval;
  });
  result.seconds = std::chrono::duration<double>(steady_clock::now() - start).count();
  result.log = outcome.log;
  read_report(outcome.report, result);
  for (PoolMeasurement& pool : result.pools) pool.measured_bytes = measured_bytes(pool.name, result);
  if (result.cause.empty()) return;
  result.status = PointResult::Status::kFailed;
  result.cause = "the child " + (outcome.failure.empty() ? "ended" : outcome.failure) + " while " + result.cause;
}

}  // namespace outrider::cli
