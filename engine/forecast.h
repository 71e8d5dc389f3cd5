// What a model would take with some settings, from its header alone, and the way to make it take all of that.
#pragma once

#include <cstddef>
#include <string>
#include <vector>

#include "engine/drafter_source.h"
#include "engine/engine.h"
#include "engine/machine/machine.h"

namespace outrider::engine {

struct LoadedModel;

struct PoolForecast {
  Pool pool;
  std::vector<MemoryUse> uses;  // one for each purpose
  size_t planned_bytes = 0;     // their sum: the peak, from the start of loading on
};

struct Forecast {
  int num_layers = 0;
  int num_gpu_layers = 0;
  int num_cpu_expert_layers = 0;
  int context_tokens = 0;
  int max_sequences = 0;
  int step_rows = 0;
  int num_snapshots = 0;
  std::vector<PoolForecast> pools;
  // Empty if it fits. Otherwise the shortfall and the nearest settings that would, and the rest is of what was asked.
  std::string refusal;
};

// Reads no weights and opens no device. Throws ModelError, and SettingsError for settings that no memory would help.
Forecast make_forecast(const config::EngineSettings& settings, const Machine& machine,
                       const DrafterFinder& find_drafter);

// The forecast that the model was loaded by.
Forecast forecast_of(const LoadedModel& model);

// Backs every pool in full and runs one largest step, so that the process is at its peak. No engine may be running.
void fill_and_step(LoadedModel& model);

}  // namespace outrider::engine
