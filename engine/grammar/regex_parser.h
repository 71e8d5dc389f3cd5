// JSON Schema's regular expressions, which are ECMAScript's.
#pragma once

#include <cstdint>
#include <string_view>
#include <vector>

#include "engine/grammar/char_set.h"
#include "engine/grammar/work_limit.h"

namespace outrider::engine::grammar {

struct Regex {
  enum class Kind : uint8_t { kSequence, kChoice, kRepeat, kCharacters, kStart, kEnd, kAhead, kNotAhead };

  Kind kind = Kind::kSequence;
  std::vector<Regex> parts;
  CharSet characters;
  int min_count = 0;
  int max_count = Pattern::kUnbounded;
};

// Throws Unenforceable.
[[nodiscard]] Regex parse_regex(std::string_view source, WorkLimit& work);

}  // namespace outrider::engine::grammar
