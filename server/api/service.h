// What the routes serve: a loaded model.
#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>
#include <string>

#include "config/engine_settings.h"
#include "config/server_settings.h"
#include "engine/engine.h"
#include "server/chat/chat_template.h"

namespace outrider::server::api {

inline constexpr const char* kBuildName = "outrider-" OUTRIDER_VERSION;

// Immutable once made.
struct Service {
  Service(engine::Engine& loaded_engine, const config::EngineSettings& engine_settings,
          config::ServerSettings server_settings);

  // A token's spelling, or nothing for none.
  [[nodiscard]] std::string spell(std::optional<TokenId> token) const;

  engine::Engine& engine;
  const engine::ModelInfo& model;
  const engine::Tokenizer& tokenizer;
  config::ServerSettings settings;
  std::string model_path;
  std::string model_id;  // the first alias, else the -hf name, else the path
  int64_t start_unix_seconds;
  size_t longest_token_bytes = 1;
  std::optional<ChatTemplate> chat_template;  // a model whose template we cannot read still serves completions
  std::string chat_template_error;
};

}  // namespace outrider::server::api
