// A request's adapter scales, on their way to a step and to the prefix cache.
#pragma once

#include <algorithm>
#include <bit>
#include <cstdint>
#include <span>

#include "kernels/step.h"

namespace outrider::engine {

// A sequence's cache key, which is 0 without adapters. It means nothing to a server with other adapters.
inline uint64_t adapter_cache_key(std::span<const float> scales) {
  uint64_t key = 0;
  for (size_t i = 0; i < scales.size(); ++i) {
    if (scales[i] != 0) key = kernels::mix_bits(key + ((i + 1) << 32U | std::bit_cast<uint32_t>(scales[i])));
  }
  return key;
}

// For the layout's newest run. It must be called for every run, with no scales for one that has none.
inline void add_adapter_scales(kernels::StepLayout& layout, std::span<const float> scales) {
  std::vector<float>& all = layout.adapter_scales;
  const size_t num_earlier_runs = layout.runs.size() - 1;
  if (std::ranges::any_of(scales, [](float scale) { return scale != 0; })) {
    all.resize(num_earlier_runs * scales.size());
    all.insert(all.end(), scales.begin(), scales.end());
  } else if (!all.empty()) {
    all.resize(all.size() + all.size() / num_earlier_runs);
  }
}

}  // namespace outrider::engine
