// What the routes serve: a loaded model.
#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <optional>
#include <string>

#include "config/engine_settings.h"
#include "config/server_settings.h"
#include "engine/engine.h"
#include "server/api/template_traits.h"
#include "server/monitor/recorder.h"

namespace outrider::engine {
class GrammarCompiler;
}

namespace outrider::server::api {

class Adapters;

inline constexpr const char* kBuildName = "outrider-" OUTRIDER_VERSION;

// Immutable once made, but for what the recorder counts and the adapters' scales.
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
  // Behind pointers, so that only the files that use them compile their headers.
  std::shared_ptr<const Chat> chat;
  std::shared_ptr<const engine::GrammarCompiler> grammars;
  std::shared_ptr<Adapters> adapters;
  TemplateTraits template_traits;
  mutable monitor::Recorder recorder;
};

}  // namespace outrider::server::api
