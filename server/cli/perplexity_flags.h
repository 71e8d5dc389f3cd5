// The flags of `outrider perplexity`, which are llama-perplexity's.
#pragma once

#include <filesystem>
#include <string>

#include "config/engine_settings.h"
#include "config/flag_set.h"

namespace outrider::cli {

struct PerplexityOptions {
  config::EngineSettings engine;  // -c is the length of a chunk, and 0 if it was not given
  std::string text;
  int max_chunks = -1;
  std::filesystem::path base_path;
  bool compares = false;  // with the base; otherwise the base is written
  bool prints_columns = false;
  bool uses_reference = false;
};

void add_perplexity_flags(config::FlagSet& flags, PerplexityOptions& options);

}  // namespace outrider::cli
