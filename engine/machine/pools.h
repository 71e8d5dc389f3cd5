// From what the machine has to what we may take.
#pragma once

#include <cstdint>
#include <optional>
#include <vector>

#include "engine/machine/host_memory.h"
#include "engine/machine/machine.h"

namespace outrider::engine {

enum class PoolKind : uint8_t { kHost, kDevice, kUnified };

// What is left to others of a supply of this size.
size_t reserve_for(const config::MemorySettings& settings, PoolKind kind, size_t total_bytes);

// As Machine::pools has them. --assume-device can only lower what `host` and `gpu` have. Throws SettingsError for a
// --memory-limit that names a pool of another kind of machine.
std::vector<Pool> make_pools(const config::MemorySettings& settings, const HostMemory& host,
                             const std::optional<kernels::GpuFacts>& gpu);

}  // namespace outrider::engine
