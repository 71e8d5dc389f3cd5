#include "server/chat/jinja/evaluator.h"

#include "server/chat/jinja/builtins.h"

namespace outrider::jinja {

using Kind = Expression::Kind;

Value Evaluator::evaluate(const Expression& expression, const Scope& scope) {
  const Budget::Level level;
  switch (expression.kind) {
    case Kind::kConstant:
      return expression.value;
    case Kind::kVariable:
      return scope.get(expression.value);
    case Kind::kList:
    case Kind::kTuple:
    case Kind::kDictionary:
    case Kind::kSlice:
      return evaluate_container(expression, scope);
    case Kind::kArithmetic:
    case Kind::kComparison:
      return evaluate_chain(expression, scope);
    case Kind::kCall:
      return call(expression, scope);
    default:
      return apply_to(evaluate(expression.operands[0], scope), expression, scope);
  }
}

// The kinds that begin by evaluating their first operand.
Value Evaluator::apply_to(const Value& first, const Expression& expression, const Scope& scope) {
  const auto operand = [&](size_t index) { return evaluate(expression.operands[index], scope); };
  line_ = expression.line;
  switch (expression.kind) {
    case Kind::kAttribute:
      return get_attribute(first, expression.value);
    case Kind::kItem:
      return get_item(first, operand(1));
    case Kind::kFilter:
      return apply_filter(expression.value.view(), first, evaluate_arguments(expression, scope));
    case Kind::kTest:
      return apply_test(expression.value.view(), first, evaluate_arguments(expression, scope));
    case Kind::kNot:
      return !first.is_true();
    case Kind::kNegate:
      return negate(first);
    case Kind::kAnd:
      return first.is_true() ? operand(1) : first;
    case Kind::kOr:
      return first.is_true() ? first : operand(1);
    case Kind::kCondition:
      return operand(first.is_true() ? 1 : 2);
    default:
      return first;  // an argument's value
  }
}

List Evaluator::evaluate_operands(const Expression& expression, const Scope& scope) {
  List values;
  values.reserve(expression.operands.size());
  for (const Expression& operand : expression.operands) values.push_back(evaluate(operand, scope));
  line_ = expression.line;
  return values;
}

Value Evaluator::evaluate_container(const Expression& expression, const Scope& scope) {
  List values = evaluate_operands(expression, scope);
  if (expression.kind == Kind::kSlice) return get_slice(values[0], values[1], values[2], values[3]);
  if (expression.kind != Kind::kDictionary) {
    return {std::move(values), expression.kind == Kind::kList ? SequenceKind::kList : SequenceKind::kTuple};
  }
  Entries entries;
  for (size_t i = 0; i < values.size(); i += 2) set_entry(entries, values[i], values[i + 1]);
  return entries;
}

Value Evaluator::evaluate_chain(const Expression& expression, const Scope& scope) {
  const bool is_comparison = expression.kind == Kind::kComparison;
  Value left = evaluate(expression.operands[0], scope);
  for (size_t i = 0; i < expression.operators.size(); ++i) {
    Value right = evaluate(expression.operands[i + 1], scope);
    line_ = expression.operands[i + 1].line;
    Value result = apply_operator(expression.operators[i], left, right);
    if (is_comparison && !result.is_true()) return false;
    left = std::move(is_comparison ? right : result);
  }
  return is_comparison ? Value(true) : left;
}

Arguments Evaluator::evaluate_arguments(const Expression& expression, const Scope& scope, Entries keywords) {
  Arguments arguments{{}, std::move(keywords)};
  for (const Expression& argument : std::span(expression.operands).subspan(1)) {
    Value value = evaluate(argument, scope);
    if (argument.kind == Kind::kKeyword) {
      set_entry(arguments.keywords, argument.value, std::move(value));
    } else if (argument.kind == Kind::kSpreadKeywords) {
      for (const auto& [name, item] : value.entries()) set_entry(arguments.keywords, name.text(), item);
    } else if (argument.kind == Kind::kSpread) {
      const Value all = value.iterated();
      arguments.positional.insert(arguments.positional.end(), all.items().begin(), all.items().end());
    } else {
      arguments.positional.push_back(std::move(value));
    }
  }
  line_ = expression.line;
  return arguments;
}

Value Evaluator::call(const Expression& expression, const Scope& scope, Entries keywords) {
  const Value function = evaluate(expression.operands[0], scope);
  const Arguments arguments = evaluate_arguments(expression, scope, std::move(keywords));
  Value result = function.object().call(arguments);
  line_ = expression.line;
  return result;
}

void Evaluator::assign(const Expression& target, const Value& value, Scope& scope) {
  if (target.kind == Kind::kVariable) return scope.set(target.value, value);
  if (target.kind == Kind::kAttribute) {
    const Value owner = evaluate(target.operands[0], scope);
    auto* space = owner.is(Value::Type::kObject) ? dynamic_cast<Namespace*>(&owner.object()) : nullptr;
    if (space == nullptr) owner.throw_expected("a namespace to assign to");
    return set_entry(space->attributes, target.value, value);
  }
  const Value all = value.iterated();
  if (all.items().size() != target.operands.size()) {
    throw RenderError("cannot unpack " + std::to_string(all.items().size()) + " values into " +
                      std::to_string(target.operands.size()));
  }
  for (size_t i = 0; i < target.operands.size(); ++i) assign(target.operands[i], all.items()[i], scope);
}

}  // namespace outrider::jinja
