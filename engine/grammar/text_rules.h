// From sets of characters and texts to rules over bytes.
#pragma once

#include <cstdint>
#include <string>
#include <string_view>

#include "engine/grammar/automaton.h"
#include "engine/grammar/network_builder.h"

namespace outrider::engine::grammar {

enum class Encoding : uint8_t { kUtf8, kJsonString };

[[nodiscard]] NodeId one_character(NetworkBuilder& builder, const CharSet& characters, Encoding encoding, NodeId next);
// `max_characters` may be Pattern::kUnbounded.
[[nodiscard]] NodeId one_text(NetworkBuilder& builder, const Automaton& texts, int max_characters, Encoding encoding,
                              NodeId next);

// As a JSON string, with only the escapes that it needs.
[[nodiscard]] std::string json_quoted(std::string_view text);

}  // namespace outrider::engine::grammar
