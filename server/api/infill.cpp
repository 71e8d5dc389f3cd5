#include "server/api/infill.h"

#include <algorithm>
#include <span>

#include "server/api/error.h"
#include "server/api/prompts.h"

namespace outrider::server::api {
namespace {

using TokenSpan = std::span<const TokenId>;

// Editors send whole files, and want an answer while the user pauses. llama-server takes as much by default.
constexpr size_t kMaxFileTokens = 2048;
constexpr size_t kNumMarkers = 4;  // BOS, prefix, suffix and middle
constexpr engine::EncodeOptions kAsText = {.parse_special = false};

void append_tokens(std::vector<TokenId>& tokens, TokenSpan more) {
  tokens.insert(tokens.end(), more.begin(), more.end());
}

TokenSpan tail_of(TokenSpan tokens, size_t max_tokens) { return tokens.last(std::min(tokens.size(), max_tokens)); }

// In the layout that code models learn a repository in, where they have its tokens.
std::vector<TokenId> read_other_files(const Service& service, const Field& files) {
  const engine::InfillTokens& markers = service.tokenizer.infill_tokens();
  std::vector<TokenId> tokens;
  const auto add_text = [&](const std::string& text) {
    append_tokens(tokens, service.tokenizer.encode(text, kAsText));
  };
  const auto add_heading = [&](TokenId marker, const std::string& name) {
    tokens.push_back(marker);
    add_text(name + '\n');
  };
  if (markers.repository) add_heading(*markers.repository, "myproject");
  for (const Field file : files) {
    const std::string name = file["filename"].string_or("tmp");
    if (markers.file_separator) {
      add_heading(*markers.file_separator, name);
    } else {
      add_text("\n\n--- snippet ---\n\n");
    }
    add_text(file["text"].string());
  }
  if (markers.file_separator) add_heading(*markers.file_separator, "filename");
  return tokens;
}

}  // namespace

std::vector<TokenId> read_infill_prompt(const Service& service, const Field& body, int max_new_tokens) {
  const engine::Tokenizer& tokenizer = service.tokenizer;
  const engine::InfillTokens& markers = tokenizer.infill_tokens();
  if (!markers.prefix || !markers.suffix || !markers.middle) {
    throw ApiError(501, "Infill is not supported by this model: it has no fill-in-the-middle tokens");
  }
  std::vector<TokenId> before = read_tokens(service, body["input_prefix"], kAsText);
  append_tokens(before, tokenizer.encode(body["prompt"].string_or(""), kAsText));  // the cursor's line, so far
  const std::vector<TokenId> after = read_tokens(service, body["input_suffix"], kAsText);
  const std::vector<TokenId> others = read_other_files(service, body["input_extra"]);

  const auto context_tokens = static_cast<size_t>(service.model.context_tokens);
  const size_t reply_tokens = max_new_tokens < 0 ? context_tokens / 4 : std::max(1, max_new_tokens);
  const size_t room =
      context_tokens - std::min(context_tokens, std::min(reply_tokens, context_tokens / 2) + kNumMarkers);
  const size_t file_room = std::min(room - std::min(others.size(), room / 4), kMaxFileTokens);
  const TokenSpan prefix = tail_of(before, file_room - file_room / 4);
  const TokenSpan suffix = TokenSpan(after).first(std::min(after.size(), file_room / 4));

  std::vector<TokenId> prompt;
  if (tokenizer.adds_bos()) prompt.push_back(*tokenizer.bos());
  append_tokens(prompt, tail_of(others, room - file_room));  // the same whatever is typed, so that it stays cached
  prompt.push_back(*markers.prefix);
  append_tokens(prompt, prefix);
  prompt.push_back(*markers.suffix);
  append_tokens(prompt, suffix);
  prompt.push_back(*markers.middle);
  return prompt;
}

}  // namespace outrider::server::api
