// Expressions to values. Everything here throws RenderError, and leaves line() at the fault.
#pragma once

#include "server/chat/jinja/scope.h"
#include "server/chat/jinja/syntax.h"

namespace outrider::jinja {

class Evaluator {
 public:
  [[nodiscard]] Value evaluate(const Expression& expression, const Scope& scope);
  // A kCall, with more keywords than it spells.
  [[nodiscard]] Value call(const Expression& expression, const Scope& scope, Entries keywords = {});
  void assign(const Expression& target, const Value& value, Scope& scope);

  [[nodiscard]] int line() const { return line_; }
  void set_line(int line) { line_ = line; }

 private:
  [[nodiscard]] List evaluate_operands(const Expression& expression, const Scope& scope);
  [[nodiscard]] Arguments evaluate_arguments(const Expression& expression, const Scope& scope, Entries keywords = {});
  [[nodiscard]] Value evaluate_container(const Expression& expression, const Scope& scope);
  [[nodiscard]] Value evaluate_chain(const Expression& expression, const Scope& scope);
  [[nodiscard]] Value apply_to(const Value& first, const Expression& expression, const Scope& scope);

  int line_ = 1;
};

}  // namespace outrider::jinja
