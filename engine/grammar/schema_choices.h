#pragma once

#include "engine/grammar/schema_reader.h"

namespace outrider::engine::grammar {

// Whether nothing that is written for one branch of the shape's open choice can fit another, so that a oneOf is
// enforced by choosing any. False when in doubt.
[[nodiscard]] bool has_exclusive_branches(const Shape& shape, SchemaReader& reader, WorkLimit& work);

}  // namespace outrider::engine::grammar
