// Operators, attributes and subscripts. All throw RenderError where Python raises.
#pragma once

#include "server/chat/jinja/value.h"

namespace outrider::jinja {

enum class Operator : uint8_t {
  kAdd,
  kSubtract,
  kMultiply,
  kDivide,
  kFloorDivide,
  kModulo,
  kPower,
  kConcatenate,
  kEqual,
  kNotEqual,
  kLess,
  kLessOrEqual,
  kGreater,
  kGreaterOrEqual,
  kIn,
  kNotIn,
};

[[nodiscard]] Value apply_operator(Operator op, const Value& left, const Value& right);
[[nodiscard]] Value negate(const Value& value);

// value.name prefers a method to an item, and value[key] an item to a method. Both give undefined if there is neither.
[[nodiscard]] Value get_attribute(const Value& value, const Value& name);
[[nodiscard]] Value get_item(const Value& value, const Value& key);
// Each bound is an integer or none.
[[nodiscard]] Value get_slice(const Value& value, const Value& start, const Value& stop, const Value& step);

}  // namespace outrider::jinja
