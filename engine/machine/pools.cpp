#include "engine/machine/pools.h"

#include <algorithm>
#include <string>

#include "engine/machine/system_files.h"

namespace outrider::engine {
namespace {

std::string device_pool_name(const kernels::GpuFacts& gpu) { return "cuda:" + std::to_string(gpu.index); }

Pool unbounded_pool(std::string name) {
  return {.name = std::move(name), .total_bytes = SIZE_MAX, .budget_bytes = SIZE_MAX};
}

void bound_pool(Pool& pool, const config::MemorySettings& settings, PoolKind kind, const Supply& supply) {
  const size_t reserve_bytes = reserve_for(settings, kind, supply.total_bytes);
  const size_t budget_bytes = less_or_zero(std::min(supply.available_bytes, supply.total_bytes), reserve_bytes);
  pool.total_bytes = std::min(pool.total_bytes, supply.total_bytes);
  if (budget_bytes >= pool.budget_bytes) return;
  pool.reserve_bytes = reserve_bytes;
  pool.budget_bytes = budget_bytes;
  pool.limited_by = supply.name;
}

// A limit for a GPU that is not in use is no mistake: instances on several GPUs may share their settings. Nor is one
// for "unified" while the CPU serves, since only a GPU can show that the memory is shared.
bool limit_applies(const config::MemoryLimit& limit, const Pool& pool, const std::optional<kernels::GpuFacts>& gpu) {
  if (limit.pool.empty() || limit.pool == pool.name) return true;
  if (!gpu) return limit.pool == "unified";
  if (pool.name == "unified" && (limit.pool == "host" || limit.pool == device_pool_name(*gpu))) {
    throw SettingsError("--memory-limit names the pool " + limit.pool +
                        ", but here the GPU and the host share one; use --memory-limit unified=SIZE");
  }
  if (limit.pool == "unified") {
    throw SettingsError("--memory-limit names the pool unified, but here the pools are host and " +
                        device_pool_name(*gpu) + "; name one of those");
  }
  return false;
}

void apply_limits(Pool& pool, const config::MemorySettings& settings, const std::optional<kernels::GpuFacts>& gpu) {
  for (const config::MemoryLimit& limit : settings.limits) {
    if (!limit_applies(limit, pool, gpu) || limit.num_bytes >= pool.budget_bytes) continue;
    pool.budget_bytes = limit.num_bytes;
    pool.limited_by = "--memory-limit";
  }
}

}  // namespace

size_t reserve_for(const config::MemorySettings& settings, PoolKind kind, size_t total_bytes) {
  constexpr size_t kMebibyte = size_t{1} << 20U;
  if (settings.reserve_bytes) return *settings.reserve_bytes;
  if (kind == PoolKind::kDevice) return std::clamp(total_bytes / 64, 256 * kMebibyte, 1024 * kMebibyte);
  // The most is left where running out can hang the host, with no OOM kill.
  if (kind == PoolKind::kUnified) return std::clamp(total_bytes / 16, 256 * kMebibyte, 8192 * kMebibyte);
  return std::clamp(total_bytes / 32, 64 * kMebibyte, 4096 * kMebibyte);
}

std::vector<Pool> make_pools(const config::MemorySettings& settings, const HostMemory& host,
                             const std::optional<kernels::GpuFacts>& gpu) {
  const std::optional<config::AssumedDevice>& assumed = settings.assumed_device;
  const bool is_unified = gpu && (gpu->is_integrated || (assumed && assumed->is_unified));
  const PoolKind host_kind = is_unified ? PoolKind::kUnified : PoolKind::kHost;
  std::vector<Pool> pools{unbounded_pool(is_unified ? "unified" : "host")};
  if (gpu && !is_unified) pools.push_back(unbounded_pool(device_pool_name(*gpu)));

  // A cgroup does not count what CUDA allocates, so in a unified pool it is only this that keeps us within its limit.
  for (Supply supply : host.supplies) {
    supply.available_bytes += host.own_bytes;
    bound_pool(pools.front(), settings, host_kind, supply);
  }
  if (gpu && !gpu->is_integrated) {
    bound_pool(pools.back(), settings, PoolKind::kDevice, {"the GPU's free memory", gpu->total_bytes, gpu->free_bytes});
  }
  if (assumed && (gpu || assumed->is_unified)) {
    bound_pool(pools.back(), settings, pools.size() > 1 ? PoolKind::kDevice : host_kind,
               {"--assume-device", assumed->num_bytes, assumed->num_bytes});
  }
  for (Pool& pool : pools) apply_limits(pool, settings, gpu);
  return pools;
}

}  // namespace outrider::engine
