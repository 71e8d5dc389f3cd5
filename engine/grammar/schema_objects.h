// Which members a schema allows an object.
#pragma once

#include <functional>

#include "engine/grammar/notation.h"
#include "engine/grammar/schema_reader.h"

namespace outrider::engine::grammar {

// Gives the rule for a member's value, which may be defined later.
using ValueRules = std::function<RuleId(const Terms&)>;

// If `value` is not null, it is an object from an enum or const, and the only one to allow.
[[nodiscard]] ObjectLayout lay_out_object(const Shape& shape, const JsonNode* value, const Speller& speller,
                                          const ValueRules& value_rules, SchemaReader& reader, NetworkBuilder& builder);

}  // namespace outrider::engine::grammar
