// What a Recorder has counted since start-up.
#pragma once

#include <algorithm>
#include <array>
#include <cstddef>
#include <cstdint>
#include <functional>
#include <map>
#include <string>

#include "engine/request.h"

namespace outrider::server::monitor {

// From a drafted token of a small model to an hour's request. Every histogram of time has these buckets.
inline constexpr auto kSecondsBounds =
    std::to_array<double>({0.001, 0.002, 0.004, 0.006, 0.01, 0.015, 0.025, 0.04, 0.06, 0.1, 0.15, 0.25, 0.5,
                           1,     2,     3,     5,     10,   20,    30,    60,   120,  300, 600,  1800, 3600});
inline constexpr auto kTokenBounds = std::to_array<double>(
    {1, 4, 16, 64, 128, 256, 512, 1024, 2048, 4096, 8192, 16384, 32768, 65536, 131072, 262144, 524288});

template <const auto& kBounds>
struct Histogram {
  std::array<uint64_t, kBounds.size() + 1> counts{};  // of values up to each bound and above the one before; the rest
  double sum = 0;

  // Adds `count` equal values that come to `total`.
  void add(double total, int count = 1) {
    counts[std::ranges::lower_bound(kBounds, total / count) - kBounds.begin()] += count;
    sum += total;
  }
};

inline constexpr size_t kNumFinishReasons = static_cast<size_t>(engine::FinishReason::kError) + 1;

struct RequestTotals {
  Histogram<kSecondsBounds> first_token_seconds;
  Histogram<kSecondsBounds> inter_token_seconds;
  Histogram<kSecondsBounds> queue_seconds;
  Histogram<kSecondsBounds> request_seconds;
  Histogram<kTokenBounds> prompt_tokens;
  Histogram<kTokenBounds> generated_tokens;
  std::array<uint64_t, kNumFinishReasons> num_finished{};  // by engine::FinishReason
  uint64_t num_abandoned = 0;
  std::map<std::string, std::map<int, uint64_t>, std::less<>> num_responses;  // by route and status
};

}  // namespace outrider::server::monitor
