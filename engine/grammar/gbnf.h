// llama.cpp's notation for grammars.
#pragma once

#include <span>
#include <string_view>

#include "engine/grammar/network_builder.h"
#include "engine/grammar/token_tables.h"

namespace outrider::engine::grammar {

// Adds the grammar's rules, and returns its `root`. Throws GrammarError, with the line and column.
[[nodiscard]] RuleId add_gbnf(NetworkBuilder& builder, std::string_view source, const TokenTables& tokens,
                              std::span<const TokenId> end_tokens);

}  // namespace outrider::engine::grammar
