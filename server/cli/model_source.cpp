#include "server/cli/model_source.h"

#include <spdlog/spdlog.h>

#include <algorithm>
#include <stdexcept>
#include <utility>

#include "engine/formats/model_file.h"
#include "engine/loaded_model.h"
#include "server/hub/fetch_model.h"

namespace outrider::cli {
namespace {

// A repository may hold drafters of several kinds.
std::vector<std::string> draft_prefixes(const config::DraftSettings& settings) {
  using enum config::DraftType;
  std::vector<std::string> prefixes;
  for (const auto& [type, prefix] : {std::pair{kMtp, "mtp-"}, {kDspark, "dspark-"}, {kDflash, "dflash-"}}) {
    if (settings.types.empty() || std::ranges::count(settings.types, type) > 0) prefixes.emplace_back(prefix);
  }
  return prefixes;
}

}  // namespace

void check_model_source(const config::EngineSettings& settings) {
  if (settings.model_path.empty() == settings.hub_model.empty()) {
    throw std::invalid_argument("name one model, with either -m PATH or -hf OWNER/REPO[:QUANT]");
  }
  if (!settings.draft.model_path.empty() && !settings.draft.hub_model.empty()) {
    throw std::invalid_argument("name one drafter, with either -md PATH or -hfd OWNER/REPO[:QUANT]");
  }
}

void resolve_model_path(config::EngineSettings& settings) {
  check_model_source(settings);
  if (!settings.hub_model.empty()) settings.model_path = hub::fetch_model(settings.hub_model);
  config::DraftSettings& draft = settings.draft;
  if (draft.hub_model.empty() || draft.is_off()) return;
  draft.model_path =
      hub::fetch_model(draft.hub_model, hub::settings_from_environment(), std::cerr, draft_prefixes(draft));
}

void drop_unused_pooling(config::EngineSettings& settings, bool asks_for_embeddings) {
  if (asks_for_embeddings || !settings.model.pooling) return;
  const bool is_encoder = engine::naming_model(settings.model_path, [&settings] {
    const auto file = engine::open_model_file(settings.model_path);
    return engine::describe_model(*file, {.pooling = config::Pooling::kNone}).encoder.has_value();
  });
  if (is_encoder) return;
  spdlog::info("--pooling is ignored: this model gives embeddings only with --embeddings");
  settings.model.pooling.reset();
}

}  // namespace outrider::cli
