// Draft files for the toy models.
#pragma once

#include <memory>
#include <string>

#include "engine/loaded_model.h"
#include "tests/engine/toy_model.h"

namespace outrider::testing {

using ToyFile = std::shared_ptr<ToyModel>;

inline constexpr int kToyRank = 8;
inline constexpr int kToyBlockSize = 5;

// The family's toy model with an embedded head as block 2.
ToyFile toy_with_mtp(const std::string& family);
// "mtp": that head and the tables, without the trunk. "dspark" or "dflash": two layers, with taps 1 and 0.
ToyFile toy_draft(const std::string& kind, const std::string& family = "qwen35");

void scale_tensor(ToyModel& file, const std::string& name, float factor);

// On the reference backend, or on the fake GPU. Without a `draft`, the settings decide.
std::unique_ptr<engine::LoadedModel> load_toy(const ToyModel& target, const ToyFile& draft,
                                              const config::EngineSettings& settings = {}, bool on_fake_gpu = false);

}  // namespace outrider::testing
