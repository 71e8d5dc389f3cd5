// Prints the benchmark's results as they come: as text, or as one JSON object a line.
#pragma once

#include <iosfwd>
#include <optional>
#include <string>
#include <vector>

#include "engine/drafter.h"
#include "engine/engine.h"
#include "kernels/backend.h"

namespace outrider::cli {

// How drafting went in a test, which ran on the same prompts without it too.
struct DraftResult {
  double plain_tokens_per_second = 0;  // 0 if unknown
  double acceptance = 0;               // of the tokens verified
  double mean_length = 0;              // over all of a sequence's steps
};

struct RateResult {
  std::string test;  // "prefill", "decode", "batch" or "batch_decode"
  int num_clients = 1;
  int prompt_tokens = 0;
  double tokens_per_second = 0;
  double limit_tokens_per_second = 0;  // 0 if unknown
  std::optional<DraftResult> drafts;
};

struct ProfileResult {
  std::string test;  // "prefill", "decode", "verify", "draft" (the drafter alone) or "round" (those two together)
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
  void begin_variant(const std::string& tuning);
  void begin_drafting(const engine::DrafterInfo& drafter);
  void add(const RateResult& rate);
  void add(const ProfileResult& profile);

 private:
  std::ostream& out_;
  bool as_json_;
  kernels::DeviceInfo device_;
};

}  // namespace outrider::cli
