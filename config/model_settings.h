// What the operator changes about the model's own mathematics.
#pragma once

#include <cstdint>
#include <filesystem>
#include <optional>
#include <string>
#include <vector>

namespace outrider::config {

enum class CacheType : uint8_t { kF16, kBF16, kQ8_0, kQ4_0 };

// Each that is empty is the file's.
struct RopeSettings {
  std::optional<std::string> scaling;          // --rope-scaling: "none", "linear" or "yarn"
  std::optional<double> base;                  // --rope-freq-base
  std::optional<double> factor;                // --rope-scale, or the inverse of --rope-freq-scale
  std::optional<int> original_context_tokens;  // --yarn-orig-ctx
  std::optional<double> extrapolation_factor;  // --yarn-ext-factor
  std::optional<double> attention_factor;      // --yarn-attn-factor
  std::optional<double> beta_fast;
  std::optional<double> beta_slow;
};

// How the hidden rows of a text become its embedding. kRank gives a pair of texts its score instead.
enum class Pooling : uint8_t { kNone, kMean, kFirst, kLast, kRank };

struct AdapterSetting {
  std::filesystem::path path;
  float scale = 1;  // for requests that name none
};

struct ModelSettings {
  CacheType key_type = CacheType::kF16;    // -ctk
  CacheType value_type = CacheType::kF16;  // -ctv
  RopeSettings rope;
  std::optional<Pooling> pooling;        // --pooling; empty is the model's
  std::vector<AdapterSetting> adapters;  // --lora, --lora-scaled
};

}  // namespace outrider::config
