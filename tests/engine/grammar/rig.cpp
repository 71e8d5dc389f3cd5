#include "tests/engine/grammar/rig.h"

#include <algorithm>
#include <stdexcept>

#include "kernels/sampling.h"
#include "tests/engine/text/small_vocabulary.h"

namespace outrider::test {
namespace {

void require_agreement(bool agrees, TokenId token) {
  if (!agrees) throw std::logic_error("the mask and accept disagree about token " + std::to_string(token));
}

// Without them, a random text would seldom get anywhere.
bool tends_to_close(std::string_view piece) {
  constexpr std::string_view kClosers[] = {"\"",     "]",        "}",         "@", ".", "\n</parameter>\n",
                                           "<|\"|>", "</think>", "<|im_end|>"};
  return std::find(std::begin(kClosers), std::end(kClosers), piece) != std::end(kClosers);
}

}  // namespace

engine::Metadata grammar_vocabulary() {
  namespace keys = engine::tokenizer_keys;
  engine::Metadata metadata = small_vocabulary();
  std::vector<std::string> tokens = std::get<std::vector<std::string>>(*metadata.find(keys::kTokens));
  std::vector<int64_t> types = std::get<std::vector<int64_t>>(*metadata.find(keys::kTokenTypes));
  const std::vector<std::string> pieces = {"{\"",
                                           "\":",
                                           "\": \"",
                                           "\",",
                                           "\"}",
                                           "\"]}",
                                           "},",
                                           "[]",
                                           "\\n",
                                           "\\\"",
                                           "\\u00",
                                           "  ",
                                           "\n  ",
                                           "\n\n",
                                           "true",
                                           "null",
                                           "12",
                                           "007",
                                           ".5",
                                           "-1",
                                           "The",
                                           " word",
                                           "name",
                                           "name",
                                           "a_b",
                                           "(x)",
                                           "x.y",
                                           "é",
                                           "日本",
                                           "naïve",
                                           "😀",
                                           "\xE6\x97",
                                           "\xA5!",
                                           "\xF0\x9F",
                                           "</",
                                           "think",
                                           ">\n",
                                           ".</",
                                           "<tool",
                                           "_call>",
                                           "<|",
                                           "|>",
                                           "</think>",
                                           "\n</parameter>\n",
                                           "abcdefghijklmnopqrstuvwx",
                                           "abcdefghijklmnopqrstuvwxy"};
  for (const std::string& piece : pieces) {
    std::string spelling;
    for (const char byte : piece) spelling += tokens[static_cast<uint8_t>(byte)];
    tokens.push_back(spelling);
    types.push_back(1);
  }
  tokens.insert(tokens.end(), {"<|\"|>", "<|channel|>"});
  types.resize(tokens.size(), 3);
  metadata.set(keys::kTokens, tokens);
  metadata.set(keys::kTokenTypes, types);
  return metadata;
}

GrammarRig::GrammarRig(const engine::Metadata& vocabulary)
    : tokenizer(vocabulary), vocab_size(tokenizer.vocab_size() + 40), compiler(tokenizer, vocab_size) {}

const GrammarRig& GrammarRig::shared() {
  static const GrammarRig kRig(grammar_vocabulary());
  return kRig;
}

TokenId GrammarRig::token(std::string_view piece) const {
  for (TokenId id = 0; id < tokenizer.vocab_size(); ++id) {
    if (tokenizer.piece(id) == piece) return id;
  }
  throw std::logic_error("no token is " + std::string(piece));
}

std::unique_ptr<engine::TokenConstraint> GrammarRig::start(const engine::Pattern& pattern) const {
  return compiler.compile({.pattern = pattern})->start();
}

std::vector<TokenId> GrammarRig::allowed(engine::TokenConstraint& constraint) const {
  std::vector<uint32_t> mask(kernels::mask_words(vocab_size), 0xDEADBEEF);
  std::vector<TokenId> tokens;
  if (!constraint.fill_mask(mask)) return tokens;
  for (TokenId id = 0; id < 32 * std::ssize(mask); ++id) {
    if (kernels::is_allowed(mask.data(), id)) tokens.push_back(id);
  }
  if (tokens.empty()) throw std::logic_error("a mask is empty");
  return tokens;
}

bool GrammarRig::matches(const engine::Pattern& pattern, std::string_view text) const {
  const std::unique_ptr<engine::TokenConstraint> constraint = start(pattern);
  std::vector<TokenId> tokens = tokenizer.encode(text);
  tokens.push_back(end_token());
  std::vector<uint32_t> mask(kernels::mask_words(vocab_size));
  return std::all_of(tokens.begin(), tokens.end(), [&](TokenId id) {
    const bool is_allowed = !constraint->fill_mask(mask) || kernels::is_allowed(mask.data(), id);
    require_agreement(constraint->accept(id) == is_allowed, id);
    return is_allowed;
  });
}

std::string GrammarRig::error(const engine::Pattern& pattern) const {
  try {
    static_cast<void>(start(pattern));
    return "";
  } catch (const engine::GrammarError& refusal) {
    return refusal.what();
  }
}

std::optional<std::string> GrammarRig::walk(const engine::ReplyRules& rules, std::mt19937& random,
                                            bool tries_every_token) const {
  constexpr int kMaxTokens = 400;
  const std::unique_ptr<engine::TokenConstraint> constraint = compiler.compile(rules)->start();
  const std::vector<TokenId>& ends = tokenizer.end_tokens();
  std::string text;
  for (int step = 0; step < kMaxTokens; ++step) {
    std::vector<TokenId> options = allowed(*constraint);
    for (TokenId id = 0; tries_every_token && id < vocab_size; ++id) {
      const bool is_accepted = constraint->accept(id);
      require_agreement(is_accepted == std::binary_search(options.begin(), options.end(), id), id);
      constraint->roll_back(is_accepted ? 1 : 0);
    }
    std::vector<TokenId> closers;
    for (const TokenId id : options) {
      if (tends_to_close(tokenizer.piece(id))) closers.push_back(id);
    }
    if (!closers.empty() && random() % 4 == 0) options = closers;
    const TokenId choice = options[random() % options.size()];
    require_agreement(constraint->accept(choice), choice);
    if (std::find(ends.begin(), ends.end(), choice) != ends.end()) return text;
    text += tokenizer.piece(choice);
  }
  return std::nullopt;
}

}  // namespace outrider::test
