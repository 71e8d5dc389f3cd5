// OpenAI's Completions.
#include <algorithm>
#include <functional>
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

// The entries of a choice's four lists: an echoed prompt's tokens, and then the generated ones.
struct ScoredTokens {
  [[nodiscard]] size_t num_echoed() const { return first_token ? 1 + choice.prompt_tokens.size() : 0; }
  // Nothing predicts a prompt's first token.
  [[nodiscard]] bool is_scored(size_t index) const { return index > 0 || !first_token; }
  [[nodiscard]] engine::TokenEvent event(size_t index) const {
    if (index >= num_echoed()) return choice.tokens.event(index - num_echoed());
    return is_scored(index) ? choice.prompt_tokens.event(index - 1) : engine::TokenEvent{.token = *first_token};
  }

  [[nodiscard]] Json name_at(size_t index) const { return name_of_token(service, event(index).token); }
  [[nodiscard]] Json logprob_at(size_t index) const {
    return is_scored(index) ? Json(finite_logprob(event(index).logprob)) : Json();
  }
  [[nodiscard]] Json top_at(size_t index) const {
    if (!is_scored(index)) return nullptr;
    const engine::TokenEvent scored = event(index);
    Json top = Json::object();
    for (const auto& [token, logprob] : scored.top_logprobs) {
      top.emplace(name_of_token(service, token), finite_logprob(logprob));
    }
    top.emplace(name_of_token(service, scored.token), finite_logprob(scored.logprob));
    return top;
  }
  [[nodiscard]] Json offset_at(size_t index) const { return offsets[index]; }

  const Service& service;
  const Choice& choice;
  std::optional<TokenId> first_token;  // of the prompt, if that is listed
  std::vector<int64_t> offsets;        // one for each entry
};

Json lists_json(ScoredTokens scored, LongJson* body) {
  const auto shared = std::make_shared<const ScoredTokens>(std::move(scored));
  const auto list = [&](Json (ScoredTokens::*entry_at)(size_t) const) {
    return list_json(body, {shared->offsets.size(), std::bind_front(entry_at, shared)});
  };
  return {{"tokens", list(&ScoredTokens::name_at)},
          {"token_logprobs", list(&ScoredTokens::logprob_at)},
          {"top_logprobs", list(&ScoredTokens::top_at)},
          {"text_offset", list(&ScoredTokens::offset_at)}};
}

class TextFormat final : public OpenAiFormat {
 public:
  TextFormat(const Call& call, bool echoes) : OpenAiFormat(call, "cmpl-", "text_completion"), echoes_(echoes) {}

  void add_text(const Choice& /*choice*/, const std::string& text, std::string& /*events*/) override { held_ += text; }

  void end_token(const Completion& completion, const Choice& choice, std::string& events) override {
    const bool is_scored = completion.request.options.num_top_logprobs >= 0 && num_listed(completion, choice) > 0;
    const bool owes_echo = echoes_ && !num_characters_.contains(choice.index);
    if (held_.empty() && !is_scored && !owes_echo) return;
    append_chunk(events, next_entry(completion, choice, std::exchange(held_, {}), /*body=*/nullptr));
  }

 private:
  Json whole_entry(const Completion& completion, const Choice& choice, LongJson& body) override {
    return next_entry(completion, choice, choice.joined(Part::Kind::kText), &body);
  }

  Json last_entry(const Choice& choice) const override { return make_entry(choice, "text", ""); }

  // Harnesses that score a prompt drop the last entry unseen, so with `echo` even an end token has one.
  [[nodiscard]] size_t num_listed(const Completion& completion, const Choice& choice) const {
    return echoes_ ? choice.tokens.size() : num_shown(completion, choice);
  }

  // With the prompt, if this is the choice's first and it is echoed.
  Json next_entry(const Completion& completion, const Choice& choice, std::string text, LongJson* body) {
    const auto [position, is_first] = num_characters_.try_emplace(choice.index, 0);
    int64_t& offset = position->second;
    ScoredTokens scored{service(), choice};
    if (echoes_ && is_first) {
      const std::string prompt = echo(completion.request.prompts[choice.prompt_index], scored);
      offset = count_characters(prompt);
      text.insert(0, prompt);
    }
    if (completion.request.options.num_top_logprobs < 0) return make_entry(choice, "text", std::move(text));
    for (size_t i = 0; i < num_listed(completion, choice); ++i) {
      scored.offsets.push_back(offset);
      const TokenId token = choice.tokens.ids()[i];
      const bool has_text = token < tokenizer().vocab_size() && !tokenizer().is_control(token);
      if (has_text) offset += count_characters(tokenizer().piece(token));
    }
    return make_entry(choice, "text", std::move(text), lists_json(std::move(scored), body));
  }

  // The prompt's text, without the BOS and the space that tokenizing puts before one.
  [[nodiscard]] std::string echo(std::span<const TokenId> prompt, ScoredTokens& scored) const {
    const bool has_bos = tokenizer().adds_bos() && prompt.front() == tokenizer().bos();
    const std::string bytes = tokenizer().decode(prompt.subspan(has_bos ? 1 : 0));
    int64_t offset = count_characters(bytes);
    for (const TokenId token : scored.choice.prompt_tokens.ids()) offset -= count_characters(tokenizer().piece(token));
    scored.first_token = prompt.front();
    scored.offsets.push_back(0);
    for (const TokenId token : scored.choice.prompt_tokens.ids()) {
      scored.offsets.push_back(std::max<int64_t>(offset, 0));
      offset += count_characters(tokenizer().piece(token));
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
