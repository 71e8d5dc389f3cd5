// What follows `is`.
#include "server/chat/jinja/builtins.h"
#include "server/chat/jinja/operators.h"
#include "server/chat/jinja/printing.h"

namespace outrider::jinja {
namespace {

using Type = Value::Type;

template <auto kPredicate>
Value property(const Value& value, const Arguments& arguments) {
  arguments.expect_none();
  return kPredicate(value);
}

template <Type kType>
bool has_type(const Value& value) {
  return value.is(kType);
}

template <bool kTruth>
bool is_boolean(const Value& value) {
  return value.is(Type::kBoolean) && value.is_true() == kTruth;
}

template <int kRemainder>
bool has_parity(const Value& value) {
  return apply_operator(Operator::kModulo, value, 2) == Value(kRemainder);
}

bool is_defined(const Value& value) { return !value.is(Type::kUndefined); }
bool is_number(const Value& value) { return value.is_number(); }
bool is_escaped(const Value& value) { return value.is_markup(); }
bool is_filter(const Value& value) { return value.is_string() && find_filter(value.view()) != nullptr; }
bool is_test(const Value& value) { return value.is_string() && find_test(value.view()) != nullptr; }

// Jinja's undefined value passes the next three, as an empty thing that raises when used.
bool is_callable(const Value& value) {
  return !is_defined(value) || (value.is(Type::kObject) && value.object().is_callable());
}
bool is_sequence(const Value& value) {
  return !is_defined(value) || value.is_string() || value.is(Type::kDictionary) || value.is_indexable_sequence();
}
bool is_iterable(const Value& value) { return is_sequence(value) || value.is(Type::kSequence); }

template <bool kUpper>
bool has_case(const Value& value) {
  return get_attribute(to_string(value), Value::string(kUpper ? "isupper" : "islower")).object().call({}).is_true();
}

template <Operator kOperator>
Value relation(const Value& value, const Arguments& arguments) {
  return apply_operator(kOperator, value, arguments.only("other"));
}

Value divisibleby(const Value& value, const Arguments& arguments) {
  return apply_operator(Operator::kModulo, value, arguments.only("num")) == Value(0);
}

Value sameas(const Value& value, const Arguments& arguments) { return value.is_same(arguments.only("other")); }

constexpr NamedBuiltin kTests[] = {
    {"defined", property<is_defined>},
    {"undefined", property<has_type<Type::kUndefined>>},
    {"none", property<has_type<Type::kNone>>},
    {"string", property<has_type<Type::kString>>},
    {"mapping", property<has_type<Type::kDictionary>>},
    {"boolean", property<has_type<Type::kBoolean>>},
    {"integer", property<has_type<Type::kInteger>>},
    {"float", property<has_type<Type::kFloat>>},
    {"number", property<is_number>},
    {"true", property<is_boolean<true>>},
    {"false", property<is_boolean<false>>},
    {"iterable", property<is_iterable>},
    {"sequence", property<is_sequence>},
    {"callable", property<is_callable>},
    {"escaped", property<is_escaped>},
    {"filter", property<is_filter>},
    {"test", property<is_test>},
    {"even", property<has_parity<0>>},
    {"odd", property<has_parity<1>>},
    {"lower", property<has_case<false>>},
    {"upper", property<has_case<true>>},
    {"divisibleby", divisibleby},
    {"sameas", sameas},
    {"in", relation<Operator::kIn>},
    {"==", relation<Operator::kEqual>},
    {"eq", relation<Operator::kEqual>},
    {"equalto", relation<Operator::kEqual>},
    {"!=", relation<Operator::kNotEqual>},
    {"ne", relation<Operator::kNotEqual>},
    {"<", relation<Operator::kLess>},
    {"lt", relation<Operator::kLess>},
    {"lessthan", relation<Operator::kLess>},
    {"<=", relation<Operator::kLessOrEqual>},
    {"le", relation<Operator::kLessOrEqual>},
    {">", relation<Operator::kGreater>},
    {"gt", relation<Operator::kGreater>},
    {"greaterthan", relation<Operator::kGreater>},
    {">=", relation<Operator::kGreaterOrEqual>},
    {"ge", relation<Operator::kGreaterOrEqual>},
};

}  // namespace

Builtin find_test(std::string_view name) { return find_builtin(kTests, name); }

bool apply_test(std::string_view name, const Value& subject, const Arguments& arguments) {
  const Budget::Level level;
  const Builtin test = find_test(name);
  if (test == nullptr) throw RenderError("there is no test named '" + std::string(name) + "'");
  return test(subject, arguments).is_true();
}

}  // namespace outrider::jinja
