#include "server/chat/jinja/operators.h"

#include <algorithm>
#include <cmath>

#include "server/chat/jinja/builtins.h"
#include "server/chat/jinja/formatting.h"
#include "server/chat/jinja/printing.h"
#include "server/chat/jinja/strings.h"

namespace outrider::jinja {
namespace {

using Type = Value::Type;

// Python's integers have no limit; these have 64 bits.
int64_t integer_arithmetic(Operator op, int64_t a, int64_t b) {
  int64_t result = 0;
  bool overflows = false;
  if (op == Operator::kAdd) {
    overflows = __builtin_add_overflow(a, b, &result);
  } else if (op == Operator::kSubtract) {
    overflows = __builtin_sub_overflow(a, b, &result);
  } else if (op == Operator::kMultiply) {
    overflows = __builtin_mul_overflow(a, b, &result);
  } else if (op == Operator::kPower) {
    result = b % 2 == 1 ? a : 1;
    if (b > 1)
      overflows = __builtin_mul_overflow(
          result, integer_arithmetic(op, integer_arithmetic(Operator::kMultiply, a, a), b / 2), &result);
  } else if (b == -1) {  // INT64_MIN / -1 traps
    result = op == Operator::kModulo ? 0 : integer_arithmetic(Operator::kSubtract, 0, a);
  } else {
    const bool rounded_up = a % b != 0 && (a < 0) != (b < 0);
    result = op == Operator::kModulo ? a % b + (rounded_up ? b : 0) : a / b - (rounded_up ? 1 : 0);
  }
  if (overflows) throw RenderError("an integer overflows");
  return result;
}

double float_arithmetic(Operator op, double a, double b) {
  if (op == Operator::kAdd) return a + b;
  if (op == Operator::kSubtract) return a - b;
  if (op == Operator::kMultiply) return a * b;
  if (op == Operator::kDivide) return a / b;
  if (op == Operator::kPower) return std::pow(a, b);
  double remainder = std::fmod(a, b);
  if (remainder != 0 && (remainder < 0) != (b < 0)) remainder += b;
  return op == Operator::kModulo ? std::copysign(remainder, b) : std::round((a - remainder) / b);
}

Value arithmetic(Operator op, const Value& left, const Value& right) {
  const bool divides = op == Operator::kDivide || op == Operator::kFloorDivide || op == Operator::kModulo;
  const bool inverts = op == Operator::kPower && right.number() < 0;
  if ((divides && !right.is_true()) || (inverts && !left.is_true())) throw RenderError("division by zero");
  if (left.is_integral() && right.is_integral() && op != Operator::kDivide && !inverts) {
    return integer_arithmetic(op, left.integer(), right.integer());
  }
  return float_arithmetic(op, left.number(), right.number());
}

bool is_list_or_tuple(const Value& value) { return value.is(SequenceKind::kList) || value.is_tuple(); }

Value like(const Value& model, List items) {
  return {std::move(items), model.is_tuple() ? SequenceKind::kTuple : SequenceKind::kList};
}

Value add_strings(const Value& left, const Value& right) {
  const bool is_markup = left.is_markup() || right.is_markup();
  Text sum;
  for (const Value* part : {&left, &right}) {
    if (is_markup && !part->is_markup()) {
      sum.append(escape_html(part->text()));
    } else {
      sum.append(part->text());
    }
  }
  return {std::move(sum), is_markup};
}

Value repeat_sequence(const Value& sequence, int64_t count) {
  if (sequence.is_string()) return {repeat(sequence.text(), count), sequence.is_markup()};
  List items;
  for (int64_t i = 0; i < count && sequence.is_true(); ++i) {
    items.insert(items.end(), sequence.items().begin(), sequence.items().end());
  }
  return like(sequence, std::move(items));
}

Value combine(Operator op, const Value& left, const Value& right) {
  if (left.is_number() && right.is_number()) return arithmetic(op, left, right);
  if (op == Operator::kModulo && left.is_string()) return format_with_percent(left.text(), right);
  if (op == Operator::kAdd && left.is_string() && right.is_string()) return add_strings(left, right);
  if (op == Operator::kAdd && is_list_or_tuple(left) && left.type_name() == right.type_name()) {
    List items = left.items();
    items.insert(items.end(), right.items().begin(), right.items().end());
    return like(left, std::move(items));
  }
  if (op == Operator::kMultiply && left.is_integral() != right.is_integral()) {
    const Value& sequence = left.is_integral() ? right : left;
    const int64_t count = (left.is_integral() ? left : right).integer();
    if (sequence.is_string() || is_list_or_tuple(sequence)) return repeat_sequence(sequence, count);
  }
  left.require_defined();
  right.require_defined();
  constexpr std::array kSymbols = {"+", "-", "*", "/", "//", "%", "**"};
  throw RenderError(std::string("cannot apply ") + kSymbols.at(static_cast<size_t>(op)) + " to " +
                    std::string(left.type_name()) + " and " + std::string(right.type_name()));
}

bool contains(const Value& container, const Value& item) {
  if (container.is_string()) return find(container.view(), item.view()) != kNotFound;
  if (container.is(Type::kDictionary)) return find_entry(container.entries(), item) != nullptr;
  const Value all = container.iterated();
  return std::find(all.items().begin(), all.items().end(), item) != all.items().end();
}

std::optional<Value> find_item(const Value& value, const Value& key) {
  if (value.is(Type::kDictionary)) {
    const Value* item = find_entry(value.entries(), key);
    return item == nullptr ? std::nullopt : std::optional(*item);
  }
  if (!key.is_integral() || (!value.is_string() && !value.is_indexable_sequence())) return std::nullopt;
  const auto length = static_cast<int64_t>(value.length());
  const int64_t index = key.integer() + (key.integer() < 0 ? length : 0);
  if (index < 0 || index >= length) return std::nullopt;
  if (!value.is_string()) return value.items()[index];
  const size_t begin = position_of_character(value.view(), index);
  return value.text().part(begin, begin + position_of_character(value.view().substr(begin), 1));
}

}  // namespace

Value apply_operator(Operator op, const Value& left, const Value& right) {
  switch (op) {
    case Operator::kConcatenate: {
      Text text;
      append_str(text, left);
      append_str(text, right);
      return text;
    }
    case Operator::kEqual:
      return left == right;
    case Operator::kNotEqual:
      return left != right;
    case Operator::kLess:
      return compare(left, right) < 0;
    case Operator::kLessOrEqual:
      return compare(left, right) <= 0;
    case Operator::kGreater:
      return compare(left, right) > 0;
    case Operator::kGreaterOrEqual:
      return compare(left, right) >= 0;
    case Operator::kIn:
      return contains(right, left);
    case Operator::kNotIn:
      return !contains(right, left);
    default:
      return combine(op, left, right);
  }
}

Value negate(const Value& value) {
  if (value.is_integral()) return integer_arithmetic(Operator::kSubtract, 0, value.integer());
  return -value.number();
}

Value get_attribute(const Value& value, const Value& name) {
  value.require_defined();
  if (std::optional<Value> attribute = find_attribute(value, name)) return *std::move(attribute);
  if (std::optional<Value> item = find_item(value, name)) return *std::move(item);
  return Value::missing(name);
}

Value get_item(const Value& value, const Value& key) {
  value.require_defined();
  if (std::optional<Value> item = find_item(value, key)) return *std::move(item);
  if (std::optional<Value> attribute = key.is_string() ? find_attribute(value, key) : std::nullopt)
    return *std::move(attribute);
  return Value::missing(key);
}

Value get_slice(const Value& value, const Value& start, const Value& stop, const Value& step) {
  if (!value.is_string() && !value.is_indexable_sequence()) value.throw_expected("a string or a list to slice");
  const auto length = static_cast<int64_t>(value.length());
  const int64_t stride = step.is(Type::kNone) ? 1 : std::clamp(step.integer(), -length - 1, length + 1);
  if (stride == 0) throw RenderError("a slice's step is zero");
  const int64_t lowest = stride > 0 ? 0 : -1;
  const int64_t highest = lowest + length;
  const auto resolve = [&](const Value& bound, int64_t by_default) {
    if (bound.is(Type::kNone)) return by_default;
    return std::clamp(bound.integer() + (bound.integer() < 0 ? length : 0), lowest, highest);
  };
  const int64_t first = resolve(start, stride > 0 ? lowest : highest);
  const int64_t last = resolve(stop, stride > 0 ? highest : lowest);
  if (value.is_string() && stride == 1) {
    const size_t begin = position_of_character(value.view(), first);
    return {value.text().part(begin, position_of_character(value.view(), std::max(first, last))), value.is_markup()};
  }
  const Value all = value.iterated();
  List items;
  for (int64_t i = first; stride > 0 ? i < last : i > last; i += stride) items.push_back(all.items()[i]);
  return value.is_string() ? join(items, Text()) : like(value, std::move(items));
}

}  // namespace outrider::jinja
