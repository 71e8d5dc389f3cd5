#include "server/chat/jinja/expression_parser.h"

#include <algorithm>
#include <charconv>

namespace outrider::jinja {
namespace {

constexpr int kMaxDepth = 200;

struct OperatorSymbol {
  std::string_view word;
  Operator op;
  int precedence;
};

constexpr int kComparisonPrecedence = 0;
constexpr int kHighestPrecedence = 4;
constexpr OperatorSymbol kOperators[] = {
    {"==", Operator::kEqual, 0},       {"!=", Operator::kNotEqual, 0}, {"<", Operator::kLess, 0},
    {"<=", Operator::kLessOrEqual, 0}, {">", Operator::kGreater, 0},   {">=", Operator::kGreaterOrEqual, 0},
    {"in", Operator::kIn, 0},          {"+", Operator::kAdd, 1},       {"-", Operator::kSubtract, 1},
    {"~", Operator::kConcatenate, 2},  {"*", Operator::kMultiply, 3},  {"/", Operator::kDivide, 3},
    {"//", Operator::kFloorDivide, 3}, {"%", Operator::kModulo, 3},    {"**", Operator::kPower, 4},
};

}  // namespace

ExpressionParser::Level::Level(ExpressionParser& parser) : depth_(parser.depth_) {
  if (depth_ == kMaxDepth) throw_at_line(parser.peek().line, "the template nests too deeply");
  ++depth_;
}

const Token& ExpressionParser::peek(size_t offset) const {
  return tokens_[std::min(position_ + offset, tokens_.size() - 1)];
}

const Token& ExpressionParser::next() {
  const Token& token = peek();
  if (token.kind != Token::Kind::kEnd) ++position_;
  return token;
}

bool ExpressionParser::at(std::string_view word, size_t offset) const {
  const Token& token = peek(offset);
  return (token.kind == Token::Kind::kName || token.kind == Token::Kind::kSymbol) && token.text == word;
}

bool ExpressionParser::accept(std::string_view word) {
  if (!at(word)) return false;
  next();
  return true;
}

void ExpressionParser::expect(std::string_view word) {
  if (!accept(word)) throw_expected("'" + std::string(word) + "'");
}

const Token& ExpressionParser::expect(Token::Kind kind, std::string_view description) {
  if (peek().kind != kind) throw_expected(description);
  return next();
}

Value ExpressionParser::expect_name() { return Text(expect(Token::Kind::kName, "a name").text); }

void ExpressionParser::throw_expected(std::string_view description) const {
  const std::string found = peek().kind == Token::Kind::kEnd      ? "the end of the template"
                            : peek().kind == Token::Kind::kString ? "a string"
                                                                  : "'" + peek().text + "'";
  throw_at_line(peek().line, "expected " + std::string(description) + ", found " + found);
}

bool ExpressionParser::mentions_since(size_t position, std::string_view name) const {
  for (; position < position_; ++position) {
    if (tokens_[position].kind == Token::Kind::kName && tokens_[position].text == name) return true;
  }
  return false;
}

template <typename... Operands>
Expression ExpressionParser::node(Kind kind, Value value, Operands... operands) const {
  Expression expression{kind, peek().line, std::move(value)};
  (add_operand(expression, std::move(operands)), ...);
  return expression;
}

// Chains such as a.b.c deepen the tree without the parser recursing.
void ExpressionParser::add_operand(Expression& parent, Expression operand) const {
  if (operand.depth == kMaxDepth) throw_at_line(peek().line, "the template nests too deeply");
  parent.depth = std::max(parent.depth, operand.depth + 1);
  parent.operands.push_back(std::move(operand));
}

Expression ExpressionParser::constant(Value value) const { return node(Kind::kConstant, std::move(value)); }
Expression ExpressionParser::variable(std::string_view name) const { return node(Kind::kVariable, Text(name)); }

bool ExpressionParser::at_tuple_end() const {
  return at(")") || at("=") || at("in") || peek().kind == Token::Kind::kTagEnd || peek().kind == Token::Kind::kPrintEnd;
}

// Passes the comma before an item, or the end of the list.
bool ExpressionParser::continues_list(std::string_view closer, bool is_first) {
  if (!is_first && !at(closer) && !accept(",")) throw_expected("',' or '" + std::string(closer) + "'");
  return !accept(closer);
}

Expression ExpressionParser::parse_tuple(bool with_condition) {
  Expression first = parse_expression(with_condition);
  if (!at(",")) return first;
  Expression tuple = node(Kind::kTuple, {}, std::move(first));
  while (accept(",") && !at_tuple_end()) add_operand(tuple, parse_expression(with_condition));
  return tuple;
}

Expression ExpressionParser::parse_target() {
  const Level level(*this);
  Expression tuple = node(Kind::kTuple, {});
  bool has_comma = false;
  do {
    if (accept("(")) {
      add_operand(tuple, parse_target());
      expect(")");
    } else {
      Expression name = node(Kind::kVariable, expect_name());
      add_operand(tuple, accept(".") ? node(Kind::kAttribute, expect_name(), std::move(name)) : std::move(name));
    }
    has_comma = has_comma || at(",");
  } while (accept(",") && !at_tuple_end());
  return has_comma ? std::move(tuple) : std::move(tuple.operands[0]);
}

Expression ExpressionParser::parse_expression(bool with_condition) {
  const Level level(*this);
  Expression value = parse_or();
  while (with_condition && accept("if")) {
    Expression test = parse_or();
    Expression otherwise = accept("else") ? parse_expression() : constant({});
    value = node(Kind::kCondition, {}, std::move(test), std::move(value), std::move(otherwise));
  }
  return value;
}

Expression ExpressionParser::parse_or() {
  Expression left = parse_and();
  while (accept("or")) left = node(Kind::kOr, {}, std::move(left), parse_and());
  return left;
}

Expression ExpressionParser::parse_and() {
  Expression left = parse_not();
  while (accept("and")) left = node(Kind::kAnd, {}, std::move(left), parse_not());
  return left;
}

Expression ExpressionParser::parse_not() {
  if (!accept("not")) return parse_operators(kComparisonPrecedence);
  const Level level(*this);
  return node(Kind::kNot, {}, parse_not());
}

std::optional<Operator> ExpressionParser::accept_operator(int precedence) {
  if (precedence == kComparisonPrecedence && at("not") && at("in", 1)) {
    position_ += 2;
    return Operator::kNotIn;
  }
  for (const OperatorSymbol& symbol : kOperators) {
    if (symbol.precedence == precedence && accept(symbol.word)) return symbol.op;
  }
  return std::nullopt;
}

Expression ExpressionParser::parse_operators(int precedence) {
  if (precedence > kHighestPrecedence) return parse_unary(/*with_filters=*/true);
  Expression first = parse_operators(precedence + 1);
  std::optional<Operator> op = accept_operator(precedence);
  if (!op) return first;
  Expression chain =
      node(precedence == kComparisonPrecedence ? Kind::kComparison : Kind::kArithmetic, {}, std::move(first));
  for (; op; op = accept_operator(precedence)) {
    chain.operators.push_back(*op);
    add_operand(chain, parse_operators(precedence + 1));
  }
  return chain;
}

// A sign binds more tightly than a filter: -1|abs is 1.
Expression ExpressionParser::parse_unary(bool with_filters) {
  Expression value;
  if (at("-") || at("+")) {
    const Level level(*this);
    const bool is_plus = next().text == "+";
    value = node(Kind::kNegate, {}, parse_unary(/*with_filters=*/false));
    if (is_plus) value = node(Kind::kNegate, {}, std::move(value));
  } else {
    value = parse_postfix(parse_primary());
  }
  while (with_filters) {
    if (accept("|")) {
      value = parse_filter(std::move(value));
    } else if (accept("is")) {
      value = parse_test(std::move(value));
    } else if (at("(")) {
      value = parse_arguments(node(Kind::kCall, {}, std::move(value)));
    } else {
      break;
    }
  }
  return value;
}

Expression ExpressionParser::parse_primary() {
  if (accept("true") || accept("True")) return constant(true);
  if (accept("false") || accept("False")) return constant(false);
  if (accept("none") || accept("None")) return constant(Value::none());
  if (peek().kind == Token::Kind::kName) return variable(next().text);
  if (peek().kind == Token::Kind::kNumber) return constant(parse_number());
  if (peek().kind != Token::Kind::kString) return parse_brackets();
  Text text;
  while (peek().kind == Token::Kind::kString) text.append(next().text);
  return constant(std::move(text));
}

Expression ExpressionParser::parse_brackets() {
  if (accept("(")) {
    Expression inner = at(")") ? node(Kind::kTuple, {}) : parse_tuple();
    expect(")");
    return inner;
  }
  if (!at("[") && !at("{")) throw_expected("an expression");
  const bool is_list = next().text == "[";
  Expression container = node(is_list ? Kind::kList : Kind::kDictionary, {});
  while (continues_list(is_list ? "]" : "}", container.operands.empty())) {
    add_operand(container, parse_expression());
    if (is_list) continue;
    expect(":");
    add_operand(container, parse_expression());
  }
  return container;
}

Value ExpressionParser::parse_number() {
  std::string digits = peek().text;
  std::erase(digits, '_');
  const size_t prefix = digits.size() > 1 ? std::string_view("bBoOxX").find(digits[1]) : std::string_view::npos;
  const int base = prefix == std::string_view::npos ? 10 : std::array{2, 8, 16}[prefix / 2];
  const bool is_float = base == 10 && digits.find_first_of(".eE") != std::string::npos;
  const char* end = digits.data() + digits.size();
  double number = 0;
  int64_t integer = 0;
  const auto [stop, error] = is_float ? std::from_chars(digits.data(), end, number)
                                      : std::from_chars(digits.data() + (base == 10 ? 0 : 2), end, integer, base);
  if (error != std::errc() || stop != end) throw_expected("a number that fits 64 bits");
  next();
  return is_float ? Value(number) : Value(integer);
}

Expression ExpressionParser::parse_postfix(Expression subject) {
  while (true) {
    if (accept(".")) {
      subject = peek().kind == Token::Kind::kNumber
                    ? node(Kind::kItem, {}, std::move(subject), constant(parse_number()))
                    : node(Kind::kAttribute, expect_name(), std::move(subject));
    } else if (accept("[")) {
      subject = parse_subscript(std::move(subject));
      expect("]");
    } else if (at("(")) {
      subject = parse_arguments(node(Kind::kCall, {}, std::move(subject)));
    } else {
      return subject;
    }
  }
}

Expression ExpressionParser::parse_subscript(Expression subject) {
  const auto parse_bound = [&] { return at(":") || at("]") ? constant(Value::none()) : parse_expression(); };
  Expression start = at(":") ? parse_bound() : parse_expression();
  if (!accept(":")) return node(Kind::kItem, {}, std::move(subject), std::move(start));
  Expression stop = parse_bound();
  accept(":");
  return node(Kind::kSlice, {}, std::move(subject), std::move(start), std::move(stop), parse_bound());
}

Expression ExpressionParser::parse_filter(Expression subject) {
  Expression filter = node(Kind::kFilter, expect_name(), std::move(subject));
  return at("(") ? parse_arguments(std::move(filter)) : std::move(filter);
}

Expression ExpressionParser::parse_test(Expression subject) {
  const bool is_negated = accept("not");
  Expression test = node(Kind::kTest, expect_name(), std::move(subject));
  const Token::Kind kind = peek().kind;
  if (at("(")) {
    test = parse_arguments(std::move(test));
  } else if (kind == Token::Kind::kString || kind == Token::Kind::kNumber || at("[") || at("{") ||
             (kind == Token::Kind::kName && !at("else") && !at("or") && !at("and"))) {
    add_operand(test, parse_postfix(parse_primary()));  // one argument needs no parentheses
  }
  return is_negated ? node(Kind::kNot, {}, std::move(test)) : std::move(test);
}

Expression ExpressionParser::parse_arguments(Expression call) {
  expect("(");
  while (continues_list(")", call.operands.size() == 1)) {
    if (at("*") || at("**")) {
      const Kind kind = next().text == "*" ? Kind::kSpread : Kind::kSpreadKeywords;
      add_operand(call, node(kind, {}, parse_expression()));
    } else if (at("=", 1)) {
      Value name = expect_name();
      expect("=");
      add_operand(call, node(Kind::kKeyword, std::move(name), parse_expression()));
    } else {
      add_operand(call, parse_expression());
    }
  }
  return call;
}

}  // namespace outrider::jinja
