// The texts that a schema allows for a string's content or for a number.
#pragma once

#include <string>

#include "engine/grammar/schema_reader.h"

namespace outrider::engine::grammar {

// These enforce every keyword but enum, const and maxLength, which is cheaper to count while matching.
[[nodiscard]] Automaton string_texts(const Shape& shape, Automaton within, SchemaReader& reader, WorkLimit& work);
[[nodiscard]] Automaton number_texts(const Shape& shape, SchemaReader& reader, WorkLimit& work);

// The keywords that restrict values of these types, as a text that is equal where they are. Empty if there are none.
[[nodiscard]] std::string scalar_signature(const Shape& shape, uint8_t types);

// Those of the shape's enum or const that are strings, numbers, booleans or null, and that fit its other keywords.
[[nodiscard]] JsonNodes scalar_values(const Shape& shape, const Automaton& strings_within, SchemaReader& reader,
                                      WorkLimit& work);

}  // namespace outrider::engine::grammar
