// OpenAI's Completions.
#include <algorithm>
#include <map>
#include <utility>

#include "engine/text/utf8.h"
#include "server/api/openai_format.h"
#include "server/api/options.h"
#include "server/api/prompts.h"
#include "server/api/reply_parts.h"

namespace outrider::server::api {
namespace {

int64_t count_characters(std::string_view text) {
  return std::ranges::count_if(text, [](unsigned char byte) { return (byte & 0xC0U) != 0x80U; });
}

// Names are keys here, so a piece that is not text gets one of its own, as OpenAI writes it: "bytes:\xe2\x80".
std::string name_of_token(const Service& service, TokenId token) {
  constexpr std::string_view kHexDigits = "0123456789abcdef";
  std::string piece = service.spell(token);
  if (engine::is_valid_utf8(piece)) return piece;
  std::string name = "bytes:";
  for (const unsigned char byte : piece) name += {'\\', 'x', kHexDigits[byte >> 4U], kHexDigits[byte & 15U]};
  return name;
}

class LogprobLists {
 public:
  explicit LogprobLists(const Service& service) : service_(service) {}

  void add(const engine::TokenEvent& event, int64_t offset) {
    Json top = Json::object();
    for (const auto& [token, logprob] : event.top_logprobs) {
      top.emplace(name_of_token(service_, token), finite_logprob(logprob));
    }
    top.emplace(name_of_token(service_, event.token), finite_logprob(event.logprob));
    add(event.token, finite_logprob(event.logprob), std::move(top), offset);
  }

  // Nothing predicts a prompt's first token.
  void add_first(TokenId token) { add(token, nullptr, nullptr, 0); }

  [[nodiscard]] Json take() && { return std::move(lists_); }

 private:
  void add(TokenId token, Json logprob, Json top, int64_t offset) {
    lists_["tokens"].push_back(name_of_token(service_, token));
    lists_["token_logprobs"].push_back(std::move(logprob));
    lists_["top_logprobs"].push_back(std::move(top));
    lists_["text_offset"].push_back(offset);
  }

  const Service& service_;
  Json lists_ = {{"tokens", Json::array()},
                 {"token_logprobs", Json::array()},
                 {"top_logprobs", Json::array()},
                 {"text_offset", Json::array()}};
};

class TextFormat final : public OpenAiFormat {
 public:
  TextFormat(const Call& call, bool echoes) : OpenAiFormat(call, "cmpl-", "text_completion"), echoes_(echoes) {}

  void add_text(const Choice& /*choice*/, const std::string& text, std::string& /*events*/) override { held_ += text; }

  void end_token(const Completion& completion, const Choice& choice, Tokens tokens, std::string& events) override {
    const bool is_scored = completion.request.options.num_top_logprobs >= 0 && !listed(completion, tokens).empty();
    const bool owes_echo = echoes_ && !num_characters_.contains(choice.index);
    if (held_.empty() && !is_scored && !owes_echo) return;
    append_chunk(events, next_entry(completion, choice, std::exchange(held_, {}), tokens));
  }

 private:
  Json whole_entry(const Completion& completion, const Choice& choice) override {
    return next_entry(completion, choice, choice.joined(Part::Kind::kText), choice.tokens);
  }

  Json last_entry(const Choice& choice) const override { return make_entry(choice, "text", ""); }

  // Harnesses that score a prompt drop the last entry unseen, so with `echo` even an end token has one.
  [[nodiscard]] Tokens listed(const Completion& completion, Tokens tokens) const {
    return echoes_ ? tokens : shown(completion, tokens);
  }

  // With the prompt, if this is the choice's first and it is echoed.
  Json next_entry(const Completion& completion, const Choice& choice, std::string text, Tokens tokens) {
    const auto [position, is_first] = num_characters_.try_emplace(choice.index, 0);
    int64_t& offset = position->second;
    LogprobLists lists(service());
    if (echoes_ && is_first) {
      const std::string prompt = echo(completion.request.prompts[choice.prompt_index], choice.prompt_tokens, lists);
      offset = count_characters(prompt);
      text.insert(0, prompt);
    }
    if (completion.request.options.num_top_logprobs < 0) return make_entry(choice, "text", std::move(text));
    for (const engine::TokenEvent& event : listed(completion, tokens)) {
      lists.add(event, offset);
      const bool has_text = event.token < tokenizer().vocab_size() && !tokenizer().is_control(event.token);
      if (has_text) offset += count_characters(tokenizer().piece(event.token));
    }
    return make_entry(choice, "text", std::move(text), std::move(lists).take());
  }

  // The prompt's text, without the BOS and the space that tokenizing puts before one.
  [[nodiscard]] std::string echo(std::span<const TokenId> prompt, Tokens scored, LogprobLists& lists) const {
    const bool has_bos = tokenizer().adds_bos() && prompt.front() == tokenizer().bos();
    const std::string bytes = tokenizer().decode(prompt.subspan(has_bos ? 1 : 0));
    int64_t offset = count_characters(bytes);
    for (const engine::TokenEvent& event : scored) offset -= count_characters(tokenizer().piece(event.token));
    lists.add_first(prompt.front());
    for (const engine::TokenEvent& event : scored) {
      lists.add(event, std::max<int64_t>(offset, 0));
      offset += count_characters(tokenizer().piece(event.token));
    }
    return engine::replace_invalid_utf8(bytes);
  }

  [[nodiscard]] const engine::Tokenizer& tokenizer() const { return service().tokenizer; }

  bool echoes_;
  std::string held_;                          // until its token's log-probability can go with it
  std::map<size_t, int64_t> num_characters_;  // so far, for each choice that has had an entry
};

}  // namespace

http::Reply post_text_completions(const Call& call) {
  CompletionRequest request = read_options(call.service, call.body, RouteKind::kText);
  int& num_top_logprobs = request.options.num_top_logprobs;
  num_top_logprobs = call.body["logprobs"].integer_or(num_top_logprobs, 0, kernels::kMaxTopLogprobs);
  const bool echoes = call.body["echo"].boolean_or(false);
  request.options.scores_prompt = echoes && num_top_logprobs >= 0;
  auto format = std::make_unique<TextFormat>(call, echoes);
  request.prompts = read_prompts(call.service, call.body["prompt"]);
  return start_completion(call, std::move(request), std::move(format));
}

}  // namespace outrider::server::api
