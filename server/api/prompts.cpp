#include "server/api/prompts.h"

#include <algorithm>
#include <nlohmann/json.hpp>

#include "server/api/completion.h"
#include "server/api/error.h"

namespace outrider::server::api {
namespace {

std::vector<TokenId> read_prompt(const Service& service, const Field& field) {
  check_text_may_fit(service, count_text_bytes(field));
  return read_tokens(service, field, {.add_special = true});
}

}  // namespace

TokenId read_token(const Service& service, const Field& field) {
  return static_cast<TokenId>(field.integer(0, service.tokenizer.vocab_size() - 1));
}

std::vector<TokenId> read_tokens(const Service& service, const Field& field, engine::EncodeOptions options) {
  const Json& parts = field.json();
  if (parts.is_string()) return service.tokenizer.encode(field.string(), options);
  if (!parts.is_array()) field.refuse("must be a string, or an array of strings and token ids");
  const auto vocab_size = static_cast<uint64_t>(service.tokenizer.vocab_size());
  std::vector<TokenId> tokens;
  tokens.reserve(parts.size());
  for (size_t i = 0; i < parts.size(); ++i) {
    const Json& part = parts[i];
    if (part.is_number_unsigned() && part.get<uint64_t>() < vocab_size) {  // spares a long prompt a path for each id
      tokens.push_back(part.get<TokenId>());
    } else if (part.is_string()) {
      const auto encoded = service.tokenizer.encode(part.get_ref<const std::string&>(), options);
      tokens.insert(tokens.end(), encoded.begin(), encoded.end());
    } else {
      tokens.push_back(read_token(service, field.at(i)));
    }
    options.add_special = false;
  }
  return tokens;
}

size_t count_text_bytes(const Field& field) {
  size_t text_bytes = 0;
  for (const Json& part : field.json()) {  // a string is its own one element
    if (part.is_string()) text_bytes += part.get_ref<const std::string&>().size();
  }
  return text_bytes;
}

bool is_one_prompt(const Field& field) {
  const Json& value = field.json();
  return !value.is_array() || value.empty() ||
         std::any_of(value.begin(), value.end(), [](const Json& part) { return part.is_number(); });
}

std::vector<std::vector<TokenId>> read_prompts(const Service& service, const Field& field) {
  if (is_one_prompt(field)) return {read_prompt(service, field)};
  const Json& value = field.json();
  if (value.size() > kMaxChoices) field.refuse("has more than " + std::to_string(kMaxChoices) + " prompts");
  std::vector<std::vector<TokenId>> prompts;
  for (size_t i = 0; i < value.size(); ++i) prompts.push_back(read_prompt(service, field.at(i)));
  return prompts;
}

void check_text_may_fit(const Service& service, size_t text_bytes) {
  const size_t fewest_tokens = text_bytes / service.longest_token_bytes;
  if (fewest_tokens >= static_cast<size_t>(service.model.context_tokens)) {
    throw ApiError::prompt_too_long(fewest_tokens, service.model.context_tokens);
  }
}

}  // namespace outrider::server::api
