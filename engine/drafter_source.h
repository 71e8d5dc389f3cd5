// How a drafter takes part in loading: it is found from headers alone, then planned for, and only then loaded.
#pragma once

#include <functional>
#include <memory>

#include "engine/drafter.h"
#include "engine/memory/plan.h"
#include "engine/models/decoder.h"

namespace outrider::engine {

// The loaded target. All of it outlives the drafter.
struct DraftTarget {
  kernels::Backend& backend;
  const Plan& plan;
  Ledger& ledger;
  const Weights& weights;
  const Caches& caches;
  Decoder& decoder;
  bool drops_page_cache = false;  // as in WeightsOptions
};

class DrafterSource {
 public:
  DrafterSource() = default;
  DrafterSource(const DrafterSource&) = delete;
  DrafterSource& operator=(const DrafterSource&) = delete;
  virtual ~DrafterSource() = default;

  // It may point into this source.
  [[nodiscard]] virtual DraftNeeds needs() const = 0;
  // The drafter keeps no reference to this source or to a file. It is null if the plan's split leaves it no way to run.
  [[nodiscard]] virtual std::unique_ptr<Drafter> load(const DraftTarget& target) const = 0;
};

// Touches no device, and returns null for no drafter. The target's file and description outlive the source.
using DrafterFinder = std::function<std::unique_ptr<DrafterSource>(
    const config::EngineSettings& settings, const ModelFile& target_file, const ModelDescription& target)>;

}  // namespace outrider::engine
