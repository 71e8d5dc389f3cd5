// From a model's header to a plan that fits and the backends that it needs, with nothing allocated on them yet.
#pragma once

#include <memory>

#include "engine/hardware.h"
#include "engine/memory/fit.h"
#include "engine/memory/sites.h"

namespace outrider::engine {

struct Deployment {
  Machine machine;
  Fit fit;
  std::unique_ptr<kernels::Backend> main;
  std::unique_ptr<kernels::Backend> host;  // null unless the model is split

  [[nodiscard]] Sites sites() const { return {*main, host.get()}; }
  [[nodiscard]] bool has_unified_pool() const { return machine.gpu && machine.pools.size() == 1; }
};

// Both throw ModelError for a shape that a backend cannot run. The first opens no device, and may return a refusal.
Fit fit_model(const ModelFile& file, const ModelDescription& model, const DraftNeeds& draft,
              const config::EngineSettings& settings, const Hardware& hardware, size_t min_driver_bytes = 0);
// The second throws the refusal as a SettingsError.
Deployment deploy(const ModelFile& file, const ModelDescription& model, const DraftNeeds& draft,
                  const config::EngineSettings& settings, Hardware hardware);

}  // namespace outrider::engine
