// Where slots are saved, and what tells this model's files from another's.
#pragma once

#include <filesystem>
#include <memory>
#include <vector>

#include "config/engine_settings.h"
#include "engine/slots/digest.h"

namespace outrider::engine {

struct ModelIdentity {
  // A file that differs in these is refused, so how they are worked out is a part of its format.
  Digest weights{};
  std::vector<Digest> adapters;  // one for each that is loaded
  // A file that differs in these is computed again from its tokens.
  Digest mathematics{};  // the architecture's keys, and the flags that change RoPE or the cache's types
  Digest drafter{};      // zero if it has no file of its own
};

struct SlotStorage {
  std::filesystem::path folder;
  ModelIdentity identity;
};

// Reads a sample of every tensor. Throws SettingsError and ModelError.
[[nodiscard]] std::shared_ptr<const SlotStorage> open_slot_storage(const std::filesystem::path& folder,
                                                                   const config::EngineSettings& settings);

}  // namespace outrider::engine
