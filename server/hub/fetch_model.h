// Downloads models from a Hugging Face hub into the cache that huggingface_hub also uses.
#pragma once

#include <filesystem>
#include <iostream>
#include <stdexcept>
#include <string>
#include <vector>

#include "server/hub/hub_settings.h"

namespace outrider::hub {

// `spec` is owner/repo or owner/repo:quant. Returns the GGUF file (its first part, if split) or the safetensors
// folder, and downloads only what the cache lacks. Progress and warnings go to `out`. Throws HubError.
// A drafter is asked for with `draft_prefixes`, as in ModelSpec.
std::filesystem::path fetch_model(const std::string& spec, const HubSettings& settings = settings_from_environment(),
                                  std::ostream& out = std::cerr, const std::vector<std::string>& draft_prefixes = {});

}  // namespace outrider::hub
