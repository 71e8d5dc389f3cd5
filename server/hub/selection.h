// Which of a repository's files make up the model that was asked for.
#pragma once

#include <string>
#include <vector>

namespace outrider::hub {

struct ModelSpec {
  std::string repo;   // owner/name
  std::string quant;  // empty for the default
};

// Throws HubError.
ModelSpec parse_spec(const std::string& spec);

// True for a relative path that stays below its folder and can be printed.
bool is_safe_path(const std::string& path);

// The parts of the GGUF model in order, whether or not `paths` has them all. Empty if `paths` holds no GGUF model and
// no quant was asked for. Throws HubError if nothing matches the quant.
std::vector<std::string> select_gguf(const std::vector<std::string>& paths, const std::string& quant);

}  // namespace outrider::hub
