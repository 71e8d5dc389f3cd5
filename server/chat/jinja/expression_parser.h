// The half of the parser that reads expressions, and its place in the tokens.
#pragma once

#include <string_view>
#include <vector>

#include "server/chat/jinja/lexer.h"
#include "server/chat/jinja/syntax.h"

namespace outrider::jinja {

// Every method may throw TemplateError.
class ExpressionParser {
 public:
  explicit ExpressionParser(std::vector<Token> tokens) : tokens_(std::move(tokens)) {}

  // Without `with_condition`, an `if` that follows is left for the statement.
  Expression parse_expression(bool with_condition = true);
  // The same, or several separated by commas.
  Expression parse_tuple(bool with_condition = true);
  Expression parse_target();
  // One filter, after its bar.
  Expression parse_filter(Expression subject);
  [[nodiscard]] Expression constant(Value value) const;
  [[nodiscard]] Expression variable(std::string_view name) const;

  [[nodiscard]] const Token& peek(size_t offset = 0) const;
  const Token& next();
  // A word is a name or a symbol.
  [[nodiscard]] bool at(std::string_view word, size_t offset = 0) const;
  bool accept(std::string_view word);
  void expect(std::string_view word);
  const Token& expect(Token::Kind kind, std::string_view description);
  Value expect_name();
  [[noreturn]] void throw_expected(std::string_view description) const;

  [[nodiscard]] size_t position() const { return position_; }
  [[nodiscard]] bool mentions_since(size_t position, std::string_view name) const;

  // One level of the parser's recursion, which is limited.
  class Level {
   public:
    explicit Level(ExpressionParser& parser);
    Level(const Level&) = delete;
    Level& operator=(const Level&) = delete;
    ~Level() { --depth_; }

   private:
    int& depth_;
  };

 private:
  using Kind = Expression::Kind;

  template <typename... Operands>
  Expression node(Kind kind, Value value, Operands... operands) const;
  void add_operand(Expression& parent, Expression operand) const;
  bool at_tuple_end() const;
  bool continues_list(std::string_view closer, bool is_first);

  Expression parse_or();
  Expression parse_and();
  Expression parse_not();
  std::optional<Operator> accept_operator(int precedence);
  Expression parse_operators(int precedence);
  Expression parse_unary(bool with_filters);
  Expression parse_primary();
  Expression parse_brackets();
  Value parse_number();
  Expression parse_postfix(Expression subject);
  Expression parse_subscript(Expression subject);
  Expression parse_test(Expression subject);
  Expression parse_arguments(Expression call);

  std::vector<Token> tokens_;
  size_t position_ = 0;
  int depth_ = 0;
};

}  // namespace outrider::jinja
