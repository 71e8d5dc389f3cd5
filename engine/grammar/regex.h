#pragma once

#include <string_view>

#include "engine/grammar/automaton.h"

namespace outrider::engine::grammar {

// The texts in which the regular expression is found. Throws Unenforceable.
[[nodiscard]] Automaton texts_matching(std::string_view regex, WorkLimit& work);

}  // namespace outrider::engine::grammar
