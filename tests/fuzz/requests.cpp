// Input: a route's path, the body of a POST to it, and what the model then writes.
#include <spdlog/spdlog.h>

#include <nlohmann/json.hpp>
#include <utility>

#include "server/api/service.h"
#include "server/service/router.h"
#include "tests/engine/text/small_vocabulary.h"
#include "tests/fuzz/fuzz.h"

namespace outrider::fuzz {
namespace {

namespace http = server::http;

engine::Metadata vocabulary_for_infill() {
  namespace keys = engine::tokenizer_keys;
  engine::Metadata metadata = test::small_vocabulary();
  std::vector<std::string> tokens = *metadata.texts(keys::kTokens);
  std::vector<int64_t> types = *metadata.integers(keys::kTokenTypes);
  tokens.insert(tokens.end(), {"<|fim_prefix|>", "<|fim_suffix|>", "<|fim_middle|>", "<|file_sep|>"});
  types.resize(tokens.size(), types[test::kStart]);
  metadata.set(keys::kTokens, tokens);
  metadata.set(keys::kTokenTypes, types);
  return metadata;
}

class Recital final : public engine::Generation {
 public:
  explicit Recital(engine::Output output) : output_(std::move(output)) {}

  engine::Output take() override { return std::exchange(output_, {}); }
  void stop() override {}

 private:
  engine::Output output_;
};

// Answers every request at once, with `reply`.
class RecitingEngine final : public engine::Engine {
 public:
  const engine::ModelInfo& model() const override { return model_; }
  const engine::Tokenizer& tokenizer() const override { return tokenizer_; }
  engine::EngineStats stats() const override { return {}; }

  std::unique_ptr<engine::Generation> submit(engine::Request request, std::function<void()> /*wake*/) override {
    const auto event = [&](TokenId token) -> engine::TokenEvent {
      require(token >= 0 && token < model_.vocab_size, "a prompt's ids are in the vocabulary");
      return {.token = token,
              .top_logprobs = std::vector<kernels::TokenLogprob>(std::clamp(request.num_top_logprobs, 0, 2))};
    };
    engine::Output output;
    for (const TokenId token : request.prompt) output.prompt_tokens.push_back(event(token));
    output.prompt_tokens.erase(output.prompt_tokens.begin(),
                               request.scores_prompt ? output.prompt_tokens.begin() + 1 : output.prompt_tokens.end());
    for (const TokenId token : tokenizer_.encode(reply)) {
      if (std::ssize(output.tokens) == request.max_new_tokens) break;
      output.tokens.emplace_back(event(token)).text = engine::replace_invalid_utf8(tokenizer_.piece(token));
    }
    if (request.pooling) output.embedding.assign(model_.width, 1);
    output.finish = {.num_prompt_tokens = static_cast<int>(request.prompt.size()),
                     .num_generated_tokens = static_cast<int>(output.tokens.size())};
    return std::make_unique<Recital>(std::move(output));
  }

  void set_pooling(config::Pooling pooling) { model_.pooling = pooling; }

  std::string reply;

 private:
  engine::Tokenizer tokenizer_{vocabulary_for_infill()};
  engine::ModelInfo model_{.vocab_size = tokenizer_.vocab_size(),
                           .width = 8,
                           .context_tokens = 4096,
                           .max_sequences = 4096,
                           .rerank_template = "<s>{query}</s>{document}"};
};

struct Served {
  Served() {
    spdlog::set_level(spdlog::level::off);
    router.start_serving(service);
  }

  RecitingEngine engine;
  server::api::Service service{engine, {}, {.embeddings = true}};
  server::api::Router router{service.settings};
};

void check_response(const http::Response& response) {
  require(response.status != 500, "no request is the server's fault");
  require(nlohmann::json::accept(response.body), "a response is JSON");
}

}  // namespace

void try_input(std::string_view input) {
  static Served served;
  const auto [path, body, text] = split<3>(input);
  served.engine.reply = text.substr(0, 256);
  served.engine.set_pooling(path.find("rank") != std::string::npos ? config::Pooling::kRank : config::Pooling::kMean);
  const http::Reply reply = served.router.handle({.method = "POST", .path = path, .body = body}, [] {});
  if (const auto* response = std::get_if<http::Response>(&reply)) return check_response(*response);
  if (const auto* deferred = std::get_if<std::unique_ptr<http::DeferredResponse>>(&reply)) {
    std::optional<http::Response> response = (*deferred)->poll();
    require(response.has_value(), "a finished generation gives a response");
    while (response->is_partial) {
      std::string part;
      response->is_partial = !(*deferred)->poll_rest(part);
      response->body += part;
    }
    return check_response(*response);
  }
  std::string events;
  require(std::get<std::unique_ptr<http::EventStream>>(reply)->poll(events), "a finished generation ends its stream");
  require(engine::is_valid_utf8(events) && events.ends_with("\n\n"), "a stream is whole events");
}

}  // namespace outrider::fuzz
