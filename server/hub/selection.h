// Which of a repository's files make up the model that was asked for.
#pragma once

#include <string>
#include <vector>

namespace outrider::hub {

struct ModelSpec {
  std::string repo;                         // owner/name
  std::string quant;                        // empty for the default
  std::vector<std::string> draft_prefixes;  // for a drafter: what its file name may begin with, best first
};

// Throws HubError.
ModelSpec parse_spec(const std::string& spec);

// True for a relative path that stays below its folder and can be printed.
bool is_safe_path(const std::string& path);

// The parts of the GGUF model in order, whether or not `paths` has them all. Empty if `paths` holds no GGUF model and
// no quant was asked for. Throws HubError if nothing matches the quant. Files with the first of `draft_prefixes` that
// any file has take the place of the models.
std::vector<std::string> select_gguf(const std::vector<std::string>& paths, const std::string& quant,
                                     const std::vector<std::string>& draft_prefixes = {});

}  // namespace outrider::hub
