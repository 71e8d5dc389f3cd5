// A model on its device, with everything that steps need.
#pragma once

#include <functional>
#include <memory>
#include <string>

#include "engine/cache/item_pool.h"
#include "engine/draft_policy.h"
#include "engine/drafter_source.h"
#include "engine/engine.h"
#include "engine/memory/plan.h"
#include "engine/models/decoder.h"
#include "engine/scheduler/stepper.h"

namespace outrider::engine {

using BackendFactory = std::function<std::unique_ptr<kernels::Backend>(const config::EngineSettings&, int num_layers)>;

// The GPU or the CPU, as -ngl asks. Throws SettingsError.
std::unique_ptr<kernels::Backend> choose_backend(const config::EngineSettings& settings, int num_layers);

// Members are in the order of loading: the whole header is checked before there is a backend, and the whole plan
// before there is a buffer. It keeps no reference to the file.
struct LoadedModel {
  LoadedModel(const ModelFile& file, const config::EngineSettings& settings, const BackendFactory& make_backend,
              const DrafterFinder& find_drafter = {});

  const ModelDescription description;
  const Tokenizer tokenizer;
  ModelInfo info;
  std::unique_ptr<DrafterSource> drafter_source;  // only while loading
  const std::unique_ptr<kernels::Backend> backend;
  const Plan plan;
  Ledger ledger;
  const Charge staging;
  const Buffer workspace;
  const Weights weights;
  Caches caches;
  Decoder decoder;
  const std::unique_ptr<Drafter> drafter;  // or null; its upkeep is part of the decoder's pass
  Stepper stepper;
};

struct LoadOptions {
  DrafterFinder find_drafter;
  std::function<void(double)> on_progress;  // with the share of the weights that is loaded, on the loading thread
};

// Opens, loads and warms up. A ModelError's message starts with the model's path.
std::shared_ptr<LoadedModel> load_model(const config::EngineSettings& settings, const LoadOptions& options);
std::shared_ptr<LoadedModel> load_model(const config::EngineSettings& settings, const BackendFactory& make_backend,
                                        const DrafterFinder& find_drafter = {});

// The engine's thread is the only user of the model's backend and caches until the engine is destroyed.
// If the device fails, open requests finish with kError, and `on_fatal_error` is called once.
std::unique_ptr<Engine> start_engine(std::shared_ptr<LoadedModel> model,
                                     std::function<void(const std::string&)> on_fatal_error, Drafting drafting = {});

}  // namespace outrider::engine
