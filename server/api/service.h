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
#include "server/monitor/recorder.h"

namespace outrider::server::api {

inline constexpr const char* kBuildName = "outrider-" OUTRIDER_VERSION;

// A model whose template we cannot read still serves whatever does not need it.
struct ParsedTemplate {
  std::optional<ChatTemplate> parsed;
  std::string error;  // why there is none
};

// Immutable once made, but for what the recorder counts.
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
  ParsedTemplate chat_template;
  ParsedTemplate tool_chat_template;  // the same, unless the model has one named tool_use
  mutable monitor::Recorder recorder;
};

}  // namespace outrider::server::api
