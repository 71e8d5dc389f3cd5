// A byte-level vocabulary small enough to work out by hand.
#pragma once

#include <string>
#include <vector>

#include "engine/formats/tokenizer_keys.h"
#include "engine/text/tokenizer.h"
#include "engine/text/utf8.h"

namespace outrider::test {

// Tokens 0 to 255 are the bytes.
enum SmallToken : TokenId {
  kAa = 256,
  kAaaa,
  kBc,
  kAb,
  kSpaceA,
  kCab,
  kHtmlEnd,
  kBos,
  kStart,
  kEnd,
  kEndOfText,
  kThink,
  kPad
};

inline engine::Metadata small_vocabulary(const std::string& pre = "qwen2") {
  namespace keys = engine::tokenizer_keys;
  std::vector<std::string> tokens(256);
  for (char32_t byte = 0, stand_in = 256; byte < 256; ++byte) {
    const bool is_printable = (byte >= '!' && byte <= '~') || (byte >= 0xA1 && byte != 0xAD);
    engine::append_utf8(tokens[byte], is_printable ? byte : stand_in++);
  }
  tokens.insert(tokens.end(), {"aa", "aaaa", "bc", "ab", "Ġa", "cab", "</s>"});
  std::vector<int64_t> types(tokens.size(), 1);
  tokens.insert(tokens.end(), {"<s>", "<|im_start|>", "<|im_end|>", "<|endoftext|>", "<think>", "[PAD268]"});
  types.insert(types.end(), {3, 3, 3, 1, 4, 5});

  engine::Metadata metadata;
  metadata.set(keys::kModel, std::string("gpt2"));
  metadata.set(keys::kPre, pre);
  metadata.set(keys::kTokens, tokens);
  metadata.set(keys::kTokenTypes, types);
  metadata.set(keys::kMerges, std::vector<std::string>{"a a", "aa aa", "b c", "a b", "Ġ a"});
  metadata.set(keys::kBos, int64_t{kBos});
  metadata.set(keys::kEos, int64_t{kEnd});
  return metadata;
}

}  // namespace outrider::test
