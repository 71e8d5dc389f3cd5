#pragma once

#include "engine/grammar/network_builder.h"
#include "engine/grammar/pattern.h"

namespace outrider::engine::grammar {

// Adds the rules for a Pattern::value, and returns the first. Throws GrammarError.
[[nodiscard]] RuleId add_schema(NetworkBuilder& builder, const Pattern& value);

}  // namespace outrider::engine::grammar
