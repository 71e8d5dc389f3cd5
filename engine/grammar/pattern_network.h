#pragma once

#include <span>
#include <string>

#include "engine/grammar/network_builder.h"
#include "engine/grammar/pattern.h"
#include "engine/grammar/token_tables.h"

namespace outrider::engine::grammar {

// A text that is equal only for equal patterns. Throws GrammarError for a pattern that is too large or too deep.
[[nodiscard]] std::string pattern_key(const Pattern& pattern);

// The pattern has passed pattern_key. Throws GrammarError.
[[nodiscard]] RuleId add_pattern(NetworkBuilder& builder, const Pattern& pattern, const TokenTables& tokens,
                                 std::span<const TokenId> end_tokens);

}  // namespace outrider::engine::grammar
