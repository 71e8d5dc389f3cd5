// Chooses the drafter. Pass find_drafter to engine::load_model, and the result is in LoadedModel::drafter.
#pragma once

#include <memory>

#include "engine/drafter_source.h"

namespace outrider::speculative {

// An engine::DrafterFinder. Null if the settings ask for no drafter, or leave the choice open and there is none.
// Throws ModelError or SettingsError for a draft that cannot be used with this target, naming the file and the cause.
std::unique_ptr<engine::DrafterSource> find_drafter(const config::EngineSettings& settings,
                                                    const engine::ModelFile& target_file,
                                                    const engine::ModelDescription& target);

// The same for a draft file that is already open.
std::unique_ptr<engine::DrafterSource> read_drafter(const config::DraftSettings& settings,
                                                    std::shared_ptr<const engine::ModelFile> file,
                                                    const engine::ModelFile& target_file,
                                                    const engine::ModelDescription& target,
                                                    const config::ModelSettings& target_settings = {});

}  // namespace outrider::speculative
