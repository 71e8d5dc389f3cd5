// OpenAI's Chat Completions, Completions and Models.
#include <algorithm>
#include <ctime>
#include <nlohmann/json.hpp>
#include <random>

#include "engine/text/utf8.h"
#include "server/api/conversation.h"
#include "server/api/options.h"
#include "server/api/prompts.h"
#include "server/api/reply_parts.h"

namespace outrider::server::api {
namespace {

using Tokens = std::span<const engine::TokenEvent>;

std::string random_id(std::string prefix) {
  constexpr std::string_view kAlphabet = "0123456789abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ";
  thread_local std::mt19937_64 random = [] {
    std::random_device device;
    std::seed_seq seed{device(), device(), device(), device()};
    return std::mt19937_64(seed);
  }();
  for (int i = 0; i < 32; ++i) prefix += kAlphabet[random() % kAlphabet.size()];
  return prefix;
}

const char* finish_reason(const engine::Finish& finish) {
  using enum engine::FinishReason;
  return finish.reason == kEndToken || finish.reason == kStopString ? "stop" : "length";
}

// A prompt counts once, however many choices it has.
Json usage_json(const Completion& completion) {
  int64_t num_prompt_tokens = 0;
  int64_t num_cached_tokens = 0;
  int64_t num_generated_tokens = 0;
  for (const Choice& choice : completion.choices) {
    num_generated_tokens += choice.finish->num_generated_tokens;
    if (choice.index % completion.request.choices_per_prompt != 0) continue;
    num_prompt_tokens += choice.finish->num_prompt_tokens;
    num_cached_tokens += choice.finish->num_cached_tokens;
  }
  return {{"prompt_tokens", num_prompt_tokens},
          {"completion_tokens", num_generated_tokens},
          {"total_tokens", num_prompt_tokens + num_generated_tokens},
          {"prompt_tokens_details", {{"cached_tokens", num_cached_tokens}}}};
}

// The envelope, usage and stream order, which both kinds of completion share.
class OpenAiFormat : public ReplyFormat {
 public:
  OpenAiFormat(const Call& call, const char* id_prefix, const char* object)
      : service_(call.service),
        envelope_({{"id", random_id(id_prefix)},
                   {"object", object},
                   {"created", std::time(nullptr)},
                   {"model", service_.model_id},
                   {"system_fingerprint", kBuildName},
                   {"choices", Json::array()}}),
        streams_usage_(call.body["stream_options"]["include_usage"].boolean_or(false)) {}

  Json whole(const Completion& completion) final {
    Json reply = envelope_;
    for (const Choice& choice : completion.choices) {
      Json entry = choice_json(completion, choice, choice.text, choice.tokens);
      entry["finish_reason"] = finish_reason(*choice.finish);
      reply["choices"].push_back(std::move(entry));
    }
    return with_totals(std::move(reply), completion);
  }

  void add_text(const Completion& completion, const Choice& choice, const std::string& text, Tokens tokens,
                std::string& events) final {
    if (text.empty() && (completion.request.options.num_top_logprobs < 0 || shown(tokens).empty())) return;
    append_json_event(events, chunk(choice_json(completion, choice, text, tokens)));
  }

  void finish_choice(const Completion& completion, const Choice& choice, std::string& events) final {
    Json entry = choice_json(completion, choice, "", {});
    entry["finish_reason"] = finish_reason(*choice.finish);
    Json last = chunk(std::move(entry));
    last["timings"] = timings_json(*choice.finish);
    append_json_event(events, last);
  }

  void close_stream(const Completion& completion, std::string& events) final {
    if (streams_usage_) append_json_event(events, with_totals(envelope_, completion));
    http::append_event(events, "[DONE]");
  }

 protected:
  // Adds the dialect's own members to a choice.
  virtual void put_text(Json& entry, const std::string& text, bool is_stream) const = 0;
  [[nodiscard]] virtual Json logprobs_json(const Choice& choice, Tokens tokens) = 0;

  [[nodiscard]] const Service& service() const { return service_; }

  [[nodiscard]] Json chunk(Json entry) const {
    Json result = envelope_;
    result["choices"].push_back(std::move(entry));
    return result;
  }

  [[nodiscard]] Json choice_json(const Completion& completion, const Choice& choice, const std::string& text,
                                 Tokens tokens) {
    Json entry = {{"index", choice.index}};
    put_text(entry, text, completion.request.stream);
    const bool with_logprobs = completion.request.options.num_top_logprobs >= 0;
    const bool is_bare_chunk = completion.request.stream && tokens.empty();
    entry["logprobs"] = with_logprobs && !is_bare_chunk ? logprobs_json(choice, shown(tokens)) : Json();
    entry["finish_reason"] = nullptr;
    return entry;
  }

 private:
  // OpenAI gives no log-probability for the token that ends a reply.
  [[nodiscard]] Tokens shown(Tokens tokens) const {
    const bool ends = !tokens.empty() && std::ranges::count(service_.tokenizer.end_tokens(), tokens.back().token) > 0;
    return tokens.first(tokens.size() - (ends ? 1 : 0));
  }

  static Json with_totals(Json reply, const Completion& completion) {
    reply["usage"] = usage_json(completion);
    reply["timings"] = timings_json(*completion.choices.front().finish);
    return reply;
  }

  const Service& service_;
  Json envelope_;
  bool streams_usage_;
};

class ChatFormat final : public OpenAiFormat {
 public:
  ChatFormat(const Call& call, bool is_stream)
      : OpenAiFormat(call, "chatcmpl-", is_stream ? "chat.completion.chunk" : "chat.completion") {}

  void open_stream(const Completion& completion, std::string& events) override {
    for (const Choice& choice : completion.choices) {
      Json entry = choice_json(completion, choice, "", {});
      entry["delta"] = {{"role", "assistant"}, {"content", ""}};
      append_json_event(events, chunk(std::move(entry)));
    }
  }

 private:
  void put_text(Json& entry, const std::string& text, bool is_stream) const override {
    if (is_stream) {
      entry["delta"] = text.empty() ? Json::object() : Json{{"content", text}};
    } else {
      entry["message"] = {{"role", "assistant"}, {"content", text}};
    }
  }

  Json logprobs_json(const Choice& /*choice*/, Tokens tokens) override {
    Json content = Json::array();
    for (const engine::TokenEvent& event : tokens) content.push_back(logprob_json(service(), event));
    return {{"content", std::move(content)}};
  }
};

class TextFormat final : public OpenAiFormat {
 public:
  explicit TextFormat(const Call& call) : OpenAiFormat(call, "cmpl-", "text_completion") {}

 private:
  void put_text(Json& entry, const std::string& text, bool /*is_stream*/) const override { entry["text"] = text; }

  Json logprobs_json(const Choice& choice, Tokens tokens) override {
    Json lists = {{"tokens", Json::array()},
                  {"token_logprobs", Json::array()},
                  {"top_logprobs", Json::array()},
                  {"text_offset", Json::array()}};
    num_characters_.resize(std::max(num_characters_.size(), choice.index + 1));
    for (const engine::TokenEvent& event : tokens) {
      Json top = Json::object();
      for (const auto& [token, logprob] : event.top_logprobs) top.emplace(name_of(token), finite_logprob(logprob));
      top.emplace(name_of(event.token), finite_logprob(event.logprob));
      lists["tokens"].push_back(name_of(event.token));
      lists["token_logprobs"].push_back(finite_logprob(event.logprob));
      lists["top_logprobs"].push_back(std::move(top));
      lists["text_offset"].push_back(num_characters_[choice.index]);
      num_characters_[choice.index] += count_characters(event.token);
    }
    return lists;
  }

  // Names are keys here, so a piece that is not text gets one of its own, as OpenAI writes it: "bytes:\xe2\x80".
  [[nodiscard]] std::string name_of(TokenId token) const {
    constexpr std::string_view kHexDigits = "0123456789abcdef";
    std::string piece = service().spell(token);
    if (engine::is_valid_utf8(piece)) return piece;
    std::string name = "bytes:";
    for (const unsigned char byte : piece) name += {'\\', 'x', kHexDigits[byte >> 4U], kHexDigits[byte & 15U]};
    return name;
  }

  [[nodiscard]] int64_t count_characters(TokenId token) const {
    if (token >= service().tokenizer.vocab_size() || service().tokenizer.is_control(token)) return 0;
    return std::ranges::count_if(service().spell(token), [](unsigned char byte) { return (byte & 0xC0U) != 0x80U; });
  }

  std::vector<int64_t> num_characters_;  // of each choice's tokens so far
};

// llama-server's own routes read a negative temperature as 0, and OpenAI's refuse it.
CompletionRequest read_openai_options(const Call& call) {
  CompletionRequest request = read_options(call.service, call.body);
  if (request.options.sampling.temperature < 0) call.body["temperature"].refuse("must not be negative");
  return request;
}

}  // namespace

http::Reply post_chat_completions(const Call& call) {
  CompletionRequest request = read_openai_options(call);
  const Field top = call.body["top_logprobs"];
  const int num_top_logprobs = top.integer_or(0, 0, kernels::kMaxTopLogprobs);
  if (call.body["logprobs"].boolean_or(false)) {
    request.options.num_top_logprobs = num_top_logprobs;
  } else if (num_top_logprobs > 0) {
    top.refuse("needs 'logprobs' to be true");
  }
  auto format = std::make_unique<ChatFormat>(call, request.stream);
  request.prompts = {read_conversation(call.service, call.body)};
  return start_completion(call, std::move(request), std::move(format));
}

http::Reply post_text_completions(const Call& call) {
  CompletionRequest request = read_openai_options(call);
  int& num_top_logprobs = request.options.num_top_logprobs;
  num_top_logprobs = call.body["logprobs"].integer_or(num_top_logprobs, 0, kernels::kMaxTopLogprobs);
  auto format = std::make_unique<TextFormat>(call);
  request.prompts = read_prompts(call.service, call.body["prompt"]);
  return start_completion(call, std::move(request), std::move(format));
}

http::Reply get_models(const Call& call) {
  const Service& service = call.service;
  const engine::ModelInfo& model = service.model;
  const Json text_only = Json::array({"text"});
  const Json entry = {{"id", service.model_id},
                      {"object", "model"},
                      {"created", service.start_unix_seconds},
                      {"owned_by", "outrider"},
                      {"aliases", service.settings.aliases},
                      {"architecture", {{"input_modalities", text_only}, {"output_modalities", text_only}}},
                      {"meta",
                       {{"n_ctx", model.context_tokens},
                        {"n_ctx_train", model.trained_context_tokens},
                        {"n_vocab", model.vocab_size},
                        {"n_embd", model.width},
                        {"n_params", model.num_parameters},
                        {"size", model.file_bytes}}}};
  const Json ollama_entry = {
      {"name", service.model_id}, {"model", service.model_id}, {"capabilities", Json::array({"completion"})}};
  return json_response({{"object", "list"}, {"data", Json::array({entry})}, {"models", Json::array({ollama_entry})}});
}

}  // namespace outrider::server::api
