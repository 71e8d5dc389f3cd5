// JSON Schema's keywords that restrict a value. All others are annotations.
#pragma once

#include <cstdint>
#include <string_view>

#include "engine/grammar/json_tree.h"

namespace outrider::engine::grammar {

struct Keyword {
  uint8_t forms = kAllTypes;  // the types that its own value may have
  uint8_t types = kAllTypes;  // of the values that it restricts
  bool is_supported = true;
};

// Null for an annotation.
[[nodiscard]] const Keyword* find_keyword(std::string_view name);
// Also checks what its forms cannot say, such as that a count is not negative.
[[nodiscard]] bool is_well_formed(const JsonNode& keyword);
// Whether it says nothing, as `"uniqueItems": false` does.
[[nodiscard]] bool is_vacuous(const JsonNode& keyword);
// Those that a well-formed `type` names.
[[nodiscard]] uint8_t named_types(const JsonNode& type);

}  // namespace outrider::engine::grammar
