// The adapter_config.json of a folder that peft saved.
#pragma once

#include <filesystem>
#include <string>
#include <utility>
#include <vector>

namespace outrider::engine {

struct PeftConfig {
  double alpha = 0;
  bool is_rank_stabilized = false;
  std::vector<std::pair<std::string, double>> alpha_pattern;  // by the end of a module's name

  [[nodiscard]] double alpha_of(const std::string& module) const;
};

// Throws ModelError, without the file's name, for whatever the engine would compute differently from peft.
PeftConfig read_peft_config(const std::filesystem::path& path);

}  // namespace outrider::engine
