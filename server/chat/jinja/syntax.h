// A parsed template.
#pragma once

#include <optional>
#include <variant>
#include <vector>

#include "server/chat/jinja/operators.h"
#include "server/chat/jinja/value.h"

namespace outrider::jinja {

struct Expression {
  // The comments give the operands.
  enum class Kind : uint8_t {
    kConstant,
    kVariable,
    kList,            // items
    kTuple,           // items
    kDictionary,      // key, value, key, value...
    kAttribute,       // subject
    kItem,            // subject, key
    kSlice,           // subject, start, stop, step
    kCall,            // function, arguments...
    kFilter,          // subject, arguments...
    kTest,            // subject, arguments...
    kKeyword,         // an argument, name=operand
    kSpread,          // an argument, *operand
    kSpreadKeywords,  // an argument, **operand
    kNot,
    kNegate,
    kAnd,         // left, right
    kOr,          // left, right
    kArithmetic,  // one more than there are operators, which apply from the left
    kComparison,  // likewise, and chained: a < b < c
    kCondition,   // test, value if true, value if false
  };

  Kind kind = Kind::kConstant;
  int line = 0;
  Value value;  // the constant, or the name of the variable, attribute, filter, test or keyword
  std::vector<Expression> operands;
  std::vector<Operator> operators;
  int depth = 0;
};

struct Statement;
using Body = std::vector<Statement>;

// A target of assignment is a variable, a tuple of targets, or an attribute of a variable that holds a namespace.
struct Assignment {
  Expression target;
  Expression value;
};

struct Print {
  Expression value;
};

struct If {
  struct Branch {
    Expression condition;
    Body body;
  };
  std::vector<Branch> branches;
  Body otherwise;
};

struct For {
  Expression target;
  Expression items;
  std::optional<Expression> condition;
  bool is_recursive = false;
  Body body;
  Body otherwise;
};

// {% set target | filters %} and {% filter filters %}, which has no target and prints the result.
struct Capture {
  static constexpr std::string_view kVariable = "captured text";  // no template can spell this name

  std::optional<Expression> target;
  Expression value;  // the filters, applied to kVariable
  Body body;
};

struct MacroDefinition {
  struct Parameter {
    Value name;
    std::optional<Expression> fallback;
  };
  Value name;
  std::vector<Parameter> parameters;
  // Extra arguments are accepted only by a body that mentions these.
  bool uses_varargs = false;
  bool uses_kwargs = false;
  Body body;
};

struct CallBlock {
  MacroDefinition caller;
  Expression call;
};

// {% with %}, {% block %}, and {% generation %}, which only marks the assistant's text for training.
struct With {
  std::vector<Assignment> assignments;
  Body body;
};

enum class Jump : uint8_t { kNone, kBreak, kContinue };

struct Statement {
  int line = 0;
  std::variant<Print, If, For, Assignment, Capture, MacroDefinition, CallBlock, With, Jump> node;
};

}  // namespace outrider::jinja
