// Splits a reply into reasoning, text and tool calls as its tokens come.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "kernels/dtype.h"

namespace outrider::server {

// Text is valid UTF-8, never empty, and never taken back.
struct ReplyPiece {
  enum class Kind : uint8_t {
    kReasoning,
    kText,
    kCall,       // opens the next call; the text is the function's whole name
    kArguments,  // of the call just opened. Joined, they are a JSON object, unless a limit cut the reply short
  };
  Kind kind = Kind::kText;
  std::string text;
};

// Never throws for what a model writes: what cannot be parsed comes out as text.
class ReplyParser {
 public:
  ReplyParser() = default;
  ReplyParser(const ReplyParser&) = delete;
  ReplyParser& operator=(const ReplyParser&) = delete;
  virtual ~ReplyParser() = default;

  // Both append what has become certain. Every generated token is added, an end token too.
  virtual void add(TokenId token, std::vector<ReplyPiece>& pieces) = 0;
  virtual void finish(std::vector<ReplyPiece>& pieces) = 0;

  // The stop string that ended the answer, if one has. Later tokens are then ignored.
  [[nodiscard]] virtual std::optional<std::string> matched_stop() const = 0;
  [[nodiscard]] virtual int num_reasoning_tokens() const = 0;
};

}  // namespace outrider::server
