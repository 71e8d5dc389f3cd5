// Prints the benchmark's results as they come: as text, or as one JSON object a line.
#pragma once

#include <iosfwd>
#include <string>
#include <vector>

#include "engine/engine.h"
#include "kernels/backend.h"

namespace outrider::cli {

struct RateResult {
  std::string test;  // "prefill", "decode", "batch" or "batch_decode"
  int num_clients = 1;
  int prompt_tokens = 0;
  double tokens_per_second = 0;
  double limit_tokens_per_second = 0;  // 0 if unknown
};

struct ProfileResult {
  std::string test;  // "prefill" or "decode"
  int num_rows = 0;
  int cached_tokens = 0;                     // of each sequence, before the step
  double step_seconds = 0;                   // as steps really run, without the profiler
  double limit_seconds = 0;                  // 0 if unknown
  std::vector<kernels::KernelTime> kernels;  // of one step
};

class BenchReport {
 public:
  BenchReport(std::ostream& out, bool as_json) : out_(out), as_json_(as_json) {}

  void begin(const engine::ModelInfo& model, const kernels::DeviceInfo& device);
  void add(const RateResult& rate);
  void add(const ProfileResult& profile);

 private:
  std::ostream& out_;
  bool as_json_;
};

}  // namespace outrider::cli
