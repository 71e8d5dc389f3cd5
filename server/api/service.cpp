#include "server/api/service.h"

#include <spdlog/spdlog.h>

#include <algorithm>
#include <ctime>

#include "server/api/adapters.h"
#include "server/chat/chat.h"

namespace outrider::server::api {

Service::Service(engine::Engine& loaded_engine, const config::EngineSettings& engine_settings,
                 config::ServerSettings server_settings)
    : engine(loaded_engine),
      model(engine.model()),
      tokenizer(engine.tokenizer()),
      settings(std::move(server_settings)),
      model_path(engine_settings.model_path.string()),
      model_id(engine_settings.hub_model.empty() ? model_path : engine_settings.hub_model),
      start_unix_seconds(std::time(nullptr)),
      chat(std::make_shared<Chat>(model, tokenizer, settings.chat)),
      grammars(std::make_shared<engine::GrammarCompiler>(tokenizer, model.vocab_size)),
      adapters(std::make_shared<Adapters>(model.adapters, settings.applies_adapters)),
      template_traits(probe_template(*chat)) {
  if (!settings.aliases.empty()) model_id = settings.aliases.front();
  for (TokenId token = 0; token < tokenizer.vocab_size(); ++token) {
    longest_token_bytes = std::max(longest_token_bytes, tokenizer.piece(token).size());
  }
  // Such a model still serves whatever does not need a template.
  if (!chat->fault().empty()) spdlog::warn("the chat routes are off. {}", chat->fault());
}

// A model's matrices may have more rows than its tokenizer has tokens.
std::string Service::spell(std::optional<TokenId> token) const {
  return token && *token < tokenizer.vocab_size() ? std::string(tokenizer.piece(*token)) : std::string();
}

}  // namespace outrider::server::api
