// What `outrider inspect` prints with --json.
#include <nlohmann/json.hpp>

#include "kernels/cuda_loader/faults.h"
#include "server/cli/inspect_point.h"

namespace outrider::cli {
namespace {

using InspectJson = nlohmann::json;

// Paths and logs need not be UTF-8.
std::string indented(const InspectJson& json) {
  return json.dump(2, ' ', false, InspectJson::error_handler_t::replace);
}

InspectJson text_or_null(const std::string& text) { return text.empty() ? InspectJson() : InspectJson(text); }

InspectJson version_json(int version) { return text_or_null(version == 0 ? "" : kernels::cuda_version_text(version)); }

InspectJson fault_json(const std::optional<kernels::GpuFault>& fault) {
  return fault ? InspectJson{{"cause", fault->cause}, {"remedy", fault->remedy}} : InspectJson();
}

InspectJson pool_json(const engine::Pool& pool) {
  return {{"name", pool.name},
          {"total_bytes", pool.total_bytes},
          {"reserve_bytes", pool.reserve_bytes},
          {"budget_bytes", pool.budget_bytes},
          {"limited_by", pool.limited_by}};
}

InspectJson gpu_json(const kernels::GpuFacts& gpu) {
  return {{"index", gpu.index},
          {"name", gpu.name},
          {"capability", kernels::capability_text(gpu.capability)},
          {"multiprocessors", gpu.num_multiprocessors},
          {"integrated", gpu.is_integrated},
          {"total_bytes", gpu.total_bytes},
          {"free_bytes", gpu.is_integrated ? InspectJson() : InspectJson(gpu.free_bytes)}};
}

InspectJson module_json(const kernels::CudaModule& module) {
  return {{"path", module.path.string()},
          {"cuda_version", version_json(module.toolkit_version)},
          {"machine_code", module.machine_code},
          {"ptx", module.ptx},
          {"error", text_or_null(module.load_error)}};
}

InspectJson point_json(const PointResult& point) {
  using enum PointResult::Status;
  InspectJson json{
      {"gpu_layers", point.num_gpu_layers},
      {"context_tokens", point.context_tokens},
      {"status", point.status == kMeasured ? "measured" : (point.status == kSkipped ? "skipped" : "failed")},
      {"cause", text_or_null(point.cause)},
      {"seconds", point.seconds},
      {"pools", InspectJson::array()},
      {"gauges", point.readings},
      {"log", point.log}};
  if (point.status != kMeasured) return json;
  for (const PoolMeasurement& pool : point.pools) {
    json["pools"].push_back({{"name", pool.name},
                             {"planned_bytes", pool.planned_bytes},
                             {"measured_bytes", pool.measured_bytes},
                             {"verdict", pool.verdict()},
                             {"purposes", pool.planned_by_purpose}});
  }
  return json;
}

}  // namespace

std::string to_json(const GpuInspection& inspection) {
  const kernels::GpuProbe& first = inspection.probes.front();
  InspectJson json{{"driver",
                    {{"kernel_version", text_or_null(first.driver.kernel_version)},
                     {"library", text_or_null(first.driver.library_path)},
                     {"cuda_version", version_json(first.driver.cuda_version)}}},
                   {"fault", first.num_gpus == 0 ? fault_json(first.fault) : InspectJson()},
                   {"modules", InspectJson::array()},
                   {"devices", InspectJson::array()}};
  for (const kernels::CudaModule& module : first.modules) json["modules"].push_back(module_json(module));
  for (int index = 0; index < first.num_gpus; ++index) {
    const kernels::GpuProbe& probe = inspection.probes[index];
    InspectJson device = probe.gpu ? gpu_json(*probe.gpu) : InspectJson{{"index", index}};
    device["runs_kernel"] = !probe.fault;
    device["module"] = text_or_null(probe.module.string());
    device["fault"] = fault_json(probe.fault);
    json["devices"].push_back(device);
  }
  for (const engine::Pool& pool : inspection.pools) json["pools"].push_back(pool_json(pool));
  return indented(json);
}

std::string to_json(const engine::Forecast& forecast, const engine::Machine& machine) {
  InspectJson json{{"fits", forecast.refusal.empty()},
                   {"refusal", text_or_null(forecast.refusal)},
                   {"gpu", machine.gpu ? gpu_json(*machine.gpu) : InspectJson()},
                   {"no_gpu_cause", text_or_null(machine.no_gpu_cause)},
                   {"layers", forecast.num_layers},
                   {"gpu_layers", forecast.num_gpu_layers},
                   {"cpu_expert_layers", forecast.num_cpu_expert_layers},
                   {"context_tokens", forecast.context_tokens},
                   {"sequences", forecast.max_sequences},
                   {"step_rows", forecast.step_rows},
                   {"snapshots", forecast.num_snapshots}};
  for (const engine::PoolForecast& pool : forecast.pools) {
    InspectJson entry = pool_json(pool.pool);
    entry["planned_bytes"] = pool.planned_bytes;
    entry["purposes"] = InspectJson::object();
    for (const engine::MemoryUse& use : pool.uses) entry["purposes"][use.purpose] = use.num_bytes;
    json["pools"].push_back(entry);
  }
  return indented(json);
}

std::string to_json(const std::vector<PointResult>& points) {
  InspectJson json{{"points", InspectJson::array()}};
  for (const PointResult& point : points) json["points"].push_back(point_json(point));
  return indented(json);
}

}  // namespace outrider::cli
