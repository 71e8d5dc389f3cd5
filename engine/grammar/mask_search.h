#pragma once

#include <cstdint>
#include <span>

#include "engine/grammar/recognizer.h"
#include "engine/grammar/token_tables.h"

namespace outrider::engine::grammar {

// Writes the mask of the tokens that can follow the state. If a grammar makes that too much work for the engine's
// thread, the mask holds only some of them. Returns the steps that it took.
size_t find_allowed_tokens(const TokenTables& tokens, Recognizer& recognizer, StateId state, std::span<uint32_t> mask);

}  // namespace outrider::engine::grammar
