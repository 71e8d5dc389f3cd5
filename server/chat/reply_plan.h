// What one request expects of its reply. The rules for sampling and the parser both follow from it, so that they agree.
#pragma once

#include <cstdint>
#include <functional>
#include <map>
#include <string>
#include <vector>

#include "kernels/dtype.h"
#include "server/chat/syntax.h"

namespace outrider::server::chat {

// A set of JSON types.
using JsonTypes = unsigned;
inline constexpr JsonTypes kNullType = 1, kBooleanType = 2, kNumberType = 4, kStringType = 8, kArrayType = 16,
                           kObjectType = 32, kAnyType = 63;

struct Tool {
  std::string name;
  std::string schema;  // of the arguments, as JSON
  bool is_strict = false;
  std::map<std::string, JsonTypes, std::less<>> parameter_types;
};

enum class Calling : uint8_t { kNoTools, kForbidden, kAllowed, kForced };

struct ReplyPlan {
  Syntax syntax;
  Place start = Place::kStart;  // where the prompt leaves the model
  Calling calling = Calling::kNoTools;
  std::vector<Tool> tools;  // only the named one, if one is
  bool allows_parallel_calls = true;
  bool extracts_reasoning = true;
  std::vector<std::string> stop_strings;
  std::vector<TokenId> end_tokens;

  [[nodiscard]] bool may_call() const { return calling == Calling::kAllowed || calling == Calling::kForced; }
};

}  // namespace outrider::server::chat
