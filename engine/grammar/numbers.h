// Numbers as texts. Their digits are limited, so that a model cannot write one for ever.
#pragma once

#include <cstdint>
#include <string>

#include "engine/grammar/automaton.h"

namespace outrider::engine::grammar {

enum class NumberSyntax : uint8_t { kInteger, kDecimal, kScientific };
enum class Relation : uint8_t { kBelow, kAtMost, kAtLeast, kAbove };

[[nodiscard]] const Automaton& number_texts(NumberSyntax syntax);

// These two are meant for intersection with integers or decimals. Their operand is a decimal without an exponent.
[[nodiscard]] Automaton numbers_that_are(Relation relation, const std::string& bound, WorkLimit& work);
[[nodiscard]] Automaton multiples_of(const std::string& factor, WorkLimit& work);

// The shortest decimal without an exponent that reads back as this value.
[[nodiscard]] std::string to_decimal(double value);

}  // namespace outrider::engine::grammar
