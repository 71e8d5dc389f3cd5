// A model on its device, with everything that steps need.
#pragma once

#include <functional>
#include <memory>
#include <optional>
#include <string>

#include "engine/cache/item_pool.h"
#include "engine/deployment.h"
#include "engine/draft_policy.h"
#include "engine/drafter_source.h"
#include "engine/encoder/pooler.h"
#include "engine/encoder/rank_head.h"
#include "engine/engine.h"
#include "engine/memory/plan.h"
#include "engine/models/decoder.h"
#include "engine/scheduler/stepper.h"

namespace outrider::engine {

struct LoadOptions {
  DrafterFinder find_drafter;
  std::function<void(double)> on_progress;  // with the share of the weights that is loaded, on the loading thread
  HardwareFinder find_hardware = engine::find_hardware;
};

// A backend that is prepared, and the weights on it.
struct LoadedSite {
  LoadedSite(const ModelFile& file, const ModelDescription& model, const kernels::StepLimits& limits,
             size_t workspace_bytes, const WeightsLayout& layout, kernels::Backend& backend, Ledger& ledger,
             const WeightsOptions& options);

  const Buffer workspace;
  const Weights weights;
};

// Members are in the order of loading: the whole header is checked before the machine is looked at, and the whole plan
// before there is a buffer. It keeps no reference to the file.
struct LoadedModel {
  LoadedModel(const ModelFile& file, const config::EngineSettings& settings, const LoadOptions& options);

  const config::MemorySettings memory_settings;
  const ModelDescription description;
  const Tokenizer tokenizer;
  ModelInfo info;
  const int max_queued;
  std::unique_ptr<DrafterSource> drafter_source;  // only while loading
  const Deployment deployment;
  kernels::Backend* const backend = deployment.main.get();
  const Plan& plan = deployment.fit.plan;
  Ledger ledger;
  const Charge staging;
  const LoadedSite main;
  const std::unique_ptr<const LoadedSite> host;  // null unless the model is split
  Caches caches;
  Decoder decoder;
  const std::unique_ptr<Drafter> drafter;  // or null; its upkeep is part of the decoder's pass
  Stepper stepper;
  const std::unique_ptr<const RankHead> rank_head;  // or null
  Pooler pooler;
};

// Puts the model's path before the message of any ModelError.
template <typename Work>
auto naming_model(const std::filesystem::path& path, const Work& work) {
  try {
    return work();
  } catch (const ModelError& error) {
    throw ModelError(path.string() + ": " + error.what());
  }
}

// Opens, loads and warms up. Throws ModelError, SettingsError and kernels::BackendError.
std::shared_ptr<LoadedModel> load_model(const config::EngineSettings& settings, const LoadOptions& options);

// The engine's thread is the only user of the model's backend and caches until the engine is destroyed.
// If the device fails, open requests finish with kError, and `on_fatal_error` is called once.
std::unique_ptr<Engine> start_engine(std::shared_ptr<LoadedModel> model,
                                     std::function<void(const std::string&)> on_fatal_error, Drafting drafting = {});

}  // namespace outrider::engine
