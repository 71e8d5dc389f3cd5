// An engine that says what a test tells it to, a byte for each token. Each row of an embedding is full of its token's
// id.
#pragma once

#include <algorithm>
#include <string>
#include <utility>
#include <vector>

#include "engine/engine.h"

namespace outrider::server::api {

// SentencePiece's kind: the 256 bytes, BOS, EOS, and the one word " a".
class ScriptedEngine final : public engine::Engine {
 public:
  static constexpr TokenId kBos = 256;
  static constexpr TokenId kEos = 257;
  static constexpr int kWidth = 256;

  explicit ScriptedEngine(std::string chat_template)
      : model_{.chat_template = std::move(chat_template),
               .vocab_size = 259,
               .width = kWidth,
               .context_tokens = 4096,
               .max_sequences = 2} {}

  const engine::ModelInfo& model() const override { return model_; }
  const engine::Tokenizer& tokenizer() const override { return tokenizer_; }
  engine::EngineStats stats() const override { return {}; }
  std::unique_ptr<engine::Generation> submit(engine::Request request, std::function<void()> /*wake*/) override {
    if (num_open >= max_open) throw engine::QueueFull("The queue is full", 7);
    last_request = request;
    return std::make_unique<Reading>(*this, std::move(request));
  }

  std::string script;
  engine::FinishReason ending = engine::FinishReason::kEndToken;
  size_t tokens_per_step = 1;
  int max_open = 100;
  int num_open = 0;
  int num_stops = 0;
  engine::Request last_request;

 private:
  class Reading final : public engine::Generation {
   public:
    Reading(ScriptedEngine& owner, engine::Request request) : owner_(owner), request_(std::move(request)) {
      ++owner_.num_open;
    }
    ~Reading() override { --owner_.num_open; }

    engine::Output take() override {
      engine::Output output;
      for (size_t i = 1; request_.scores_prompt && position_ == 0 && i < request_.prompt.size(); ++i) {
        output.prompt_tokens.push_back({.token = request_.prompt[i], .logprob = -1});
      }
      for (const char byte : owner_.script.substr(position_, owner_.tokens_per_step)) {
        output.tokens.push_back({.token = static_cast<unsigned char>(byte), .text = {byte}});
      }
      position_ += output.tokens.size();
      if (request_.pooling) {
        for (const TokenId token : request_.prompt)
          output.embedding.insert(output.embedding.end(), kWidth, static_cast<float>(token));
      }
      if (position_ < owner_.script.size() && !is_stopped_) return output;
      const engine::FinishReason reason = is_stopped_ ? engine::FinishReason::kStopString : owner_.ending;
      const bool ends = reason == engine::FinishReason::kEndToken;
      if (ends) output.tokens.push_back({.token = kEos});
      output.finish = {.reason = reason,
                       .detail = reason == engine::FinishReason::kError ? "device lost" : "",
                       .num_prompt_tokens = static_cast<int>(request_.prompt.size()),
                       .num_generated_tokens = static_cast<int>(position_) + (ends ? 1 : 0)};
      return output;
    }

    void stop() override {
      is_stopped_ = true;
      ++owner_.num_stops;
    }

   private:
    ScriptedEngine& owner_;
    engine::Request request_;
    size_t position_ = 0;
    bool is_stopped_ = false;
  };

  static engine::Metadata vocabulary() {
    constexpr std::string_view kHexDigits = "0123456789ABCDEF";
    std::vector<std::string> tokens;
    for (const char high : kHexDigits) {
      for (const char low : kHexDigits) tokens.push_back({'<', '0', 'x', high, low, '>'});
    }
    std::vector<int64_t> types(tokens.size(), 6);
    tokens.insert(tokens.end(), {"<s>", "</s>", "▁a"});
    types.insert(types.end(), {3, 3, 1});
    engine::Metadata metadata;
    metadata.set("tokenizer.ggml.model", std::string("llama"));
    metadata.set("tokenizer.ggml.tokens", tokens);
    metadata.set("tokenizer.ggml.token_type", types);
    metadata.set("tokenizer.ggml.scores", std::vector<float>(tokens.size()));
    metadata.set("tokenizer.ggml.bos_token_id", int64_t{kBos});
    metadata.set("tokenizer.ggml.eos_token_id", int64_t{kEos});
    return metadata;
  }

  engine::ModelInfo model_;
  engine::Tokenizer tokenizer_{vocabulary()};
};

}  // namespace outrider::server::api
