#include "server/api/service.h"

#include <algorithm>
#include <ctime>

namespace outrider::server::api {

Service::Service(engine::Engine& loaded_engine, const config::EngineSettings& engine_settings,
                 config::ServerSettings server_settings)
    : engine(loaded_engine),
      model(engine.model()),
      tokenizer(engine.tokenizer()),
      settings(std::move(server_settings)),
      model_path(engine_settings.model_path.string()),
      model_id(engine_settings.hub_model.empty() ? model_path : engine_settings.hub_model),
      start_unix_seconds(std::time(nullptr)) {
  if (!settings.aliases.empty()) model_id = settings.aliases.front();
  for (TokenId token = 0; token < tokenizer.vocab_size(); ++token) {
    longest_token_bytes = std::max(longest_token_bytes, tokenizer.piece(token).size());
  }
  const auto parse = [this](const std::string& source) -> ParsedTemplate {
    try {
      return {.parsed = ChatTemplate(source, spell(tokenizer.bos()), spell(tokenizer.eos()))};
    } catch (const TemplateError& error) {
      return {.error = error.what()};
    }
  };
  chat_template = parse(model.chat_template);
  tool_chat_template = model.tool_chat_template.empty() ? chat_template : parse(model.tool_chat_template);
}

// A model's matrices may have more rows than its tokenizer has tokens.
std::string Service::spell(std::optional<TokenId> token) const {
  return token && *token < tokenizer.vocab_size() ? std::string(tokenizer.piece(*token)) : std::string();
}

}  // namespace outrider::server::api
