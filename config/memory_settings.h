// What the operator chooses about memory.
#pragma once

#include <cstddef>
#include <filesystem>
#include <optional>
#include <string>
#include <vector>

namespace outrider::config {

// --memory-limit [POOL=]SIZE
struct MemoryLimit {
  std::string pool;  // "host", "cuda:N" or "unified"; empty for every pool
  size_t num_bytes = 0;
};

// --assume-device unified:SIZE or discrete:SIZE
struct AssumedDevice {
  bool is_unified = false;
  size_t num_bytes = 0;
};

struct MemorySettings {
  std::vector<MemoryLimit> limits;
  std::optional<AssumedDevice> assumed_device;
  bool fit = true;                            // --fit; without it, what is left to its default does not shrink
  std::optional<size_t> reserve_bytes;        // --fit-target: left to others in each pool; empty chooses by its size
  std::optional<int> snapshots_per_sequence;  // --ctx-checkpoints: the most recurrent states saved for each of -np
  std::optional<size_t> max_snapshot_bytes;   // --cache-ram; SIZE_MAX for no limit
  std::filesystem::path system_root = "/";    // --system-root: the folder that holds proc/ and sys/
};

}  // namespace outrider::config
