// What the operator chooses about the model and the engine.
#pragma once

#include <filesystem>
#include <optional>
#include <string>

#include "config/draft_settings.h"

namespace outrider::config {

struct EngineSettings {
  std::filesystem::path model_path;
  std::string hub_model;              // -hf owner/repo[:quant]; the program fetches it and fills in model_path
  std::optional<int> num_gpu_layers;  // -ngl; empty takes the GPU if there is one, and 0 never touches CUDA
  int context_tokens = 0;             // -c: one pool that all sequences share; 0 is the model's own length
  int max_sequences = 0;              // -np: how many run at once; 0 lets the engine choose
  int num_threads = 0;                // -t; 0 is one for each physical core
  int batch_tokens = 0;               // -b and -ub: a step holds no more rows than either; 0 lets the engine choose
  int micro_batch_tokens = 0;
  DraftSettings draft;
};

}  // namespace outrider::config
