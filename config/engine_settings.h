// What the operator chooses about the model and the engine.
#pragma once

#include <filesystem>
#include <optional>
#include <string>

#include "config/draft_settings.h"
#include "config/memory_settings.h"
#include "config/model_settings.h"

namespace outrider::config {

struct EngineSettings {
  std::filesystem::path model_path;
  std::string hub_model;              // -hf owner/repo[:quant]; the program fetches it and fills in model_path
  std::optional<int> num_gpu_layers;  // -ngl; empty takes as many as fit, and 0 never touches CUDA
  int context_tokens = 0;             // -c: one pool that all sequences share; 0 is the model's own length
  int max_sequences = 0;              // -np: how many run at once; 0 lets the engine choose
  int num_threads = 0;                // -t; 0 is one for each physical core
  int batch_tokens = 0;               // -b and -ub: a step holds no more rows than either; 0 lets the engine choose
  int micro_batch_tokens = 0;
  DraftSettings draft;
  int num_cpu_expert_layers = 0;  // --n-cpu-moe: the first so many layers keep their experts on the CPU
  int gpu_index = 0;              // -dev CUDAn, -mg
  int gpu_wait_seconds = 10;      // --gpu-wait: for a driver that is still starting, if -ngl asks for the GPU
  int max_queued = 2048;          // --max-queue: sequences that may wait beyond those that run
  MemorySettings memory;
  ModelSettings model;
};

}  // namespace outrider::config
