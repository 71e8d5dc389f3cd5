// The benchmark itself, apart from its command line.
#pragma once

#include <iosfwd>
#include <string>
#include <vector>

#include "engine/loaded_model.h"

namespace outrider::cli {

struct BenchOptions {
  std::vector<int> prompt_tokens{714, 5614, 16814};  // a prefill and a decode rate for each, with one client
  std::vector<int> client_counts{8, 32};
  int client_prompt_tokens = 512;
  int num_predict = 512;  // 2 or more
  bool profile = false;
  bool json = false;
  std::vector<std::string> variants;  // values of OUTRIDER_CUDA_TUNING, under each of which steps are profiled
};

// -c and -np, where unset, become just what the options need. Throws an exception whose message is fit to show.
void bench(config::EngineSettings settings, const BenchOptions& options, std::ostream& out);

}  // namespace outrider::cli
