#include "server/chat/jinja/interpreter.h"

#include <algorithm>

#include "server/chat/jinja/builtins.h"
#include "server/chat/jinja/evaluator.h"
#include "server/chat/jinja/lexer.h"
#include "server/chat/jinja/loop.h"
#include "server/chat/jinja/printing.h"
#include "server/chat/template_error.h"

namespace outrider::jinja {
namespace {

class Interpreter {
 public:
  explicit Interpreter(size_t max_output_bytes) : max_output_bytes_(max_output_bytes) {}

  [[nodiscard]] int line() const { return evaluator_.line(); }

  Jump execute(const Body& body, Scope& scope, Text& out) {
    for (const Statement& statement : body) {
      const Budget::Level level;
      evaluator_.set_line(statement.line);
      const Jump jump = std::visit([&](const auto& node) { return run(node, scope, out); }, statement.node);
      if (out.size() > max_output_bytes_) throw LimitError("the template's output is too long");
      if (jump != Jump::kNone) return jump;
    }
    return Jump::kNone;
  }

 private:
  class Macro : public Object {
   public:
    Macro(Interpreter& interpreter, const MacroDefinition& definition, Scope& scope)
        : Object("macro"), interpreter_(interpreter), definition_(definition), scope_(scope.watch()) {}

    [[nodiscard]] Value attribute(const Value& /*self*/, const Value& name) override {
      return name.view() == "name" ? definition_.name : Value::missing(name);
    }
    [[nodiscard]] bool is_callable() const override { return true; }

    Value call(const Arguments& arguments) override {
      const std::shared_ptr<const Scope> outer = scope_.lock();
      if (!outer) throw_misuse("is called outside the block that defines it");
      Scope scope(outer.get());
      bind(arguments, scope);
      Text out;
      interpreter_.execute(definition_.body, scope, out);
      return out;
    }

   private:
    [[noreturn]] void throw_misuse(const std::string& what) const {
      throw RenderError("the macro '" + std::string(definition_.name.view()) + "' " + what);
    }

    void bind(const Arguments& arguments, Scope& scope) const {
      Entries keywords = arguments.keywords;
      const auto take_keyword = [&](const Value& name) -> std::optional<Value> {
        const auto entry =
            std::find_if(keywords.begin(), keywords.end(), [&](const auto& other) { return other.first == name; });
        if (entry == keywords.end()) return std::nullopt;
        Value value = std::move(entry->second);
        keywords.erase(entry);
        return value;
      };
      auto positional = arguments.positional.begin();
      for (const auto& [name, fallback] : definition_.parameters) {
        std::optional<Value> value = positional != arguments.positional.end() ? *positional++ : take_keyword(name);
        if (!value) value = fallback ? interpreter_.evaluator_.evaluate(*fallback, scope) : Value::missing(name);
        scope.set(name, *std::move(value));
      }
      if (const std::optional<Value> caller = take_keyword(interpreter_.caller_name_))
        scope.set(interpreter_.caller_name_, *caller);

      if (definition_.uses_varargs) {
        scope.set(Text("varargs"), {List(positional, arguments.positional.end()), SequenceKind::kTuple});
      } else if (positional != arguments.positional.end()) {
        throw_misuse("is given too many arguments");
      }
      if (definition_.uses_kwargs) {
        scope.set(Text("kwargs"), std::move(keywords));
      } else if (!keywords.empty()) {
        throw_misuse("takes no argument '" + std::string(keywords[0].first.view()) + "'");
      }
    }

    Interpreter& interpreter_;
    const MacroDefinition& definition_;
    std::weak_ptr<const Scope> scope_;
  };

  static Jump run(Jump jump, Scope& /*scope*/, Text& /*out*/) { return jump; }

  Jump run(const Print& node, Scope& scope, Text& out) {
    append_str(out, evaluator_.evaluate(node.value, scope));
    return Jump::kNone;
  }

  Jump run(const Assignment& node, Scope& scope, Text& /*out*/) {
    evaluator_.assign(node.target, evaluator_.evaluate(node.value, scope), scope);
    return Jump::kNone;
  }

  Jump run(const If& node, Scope& scope, Text& out) {
    for (const If::Branch& branch : node.branches) {
      if (evaluator_.evaluate(branch.condition, scope).is_true()) return execute(branch.body, scope, out);
    }
    return execute(node.otherwise, scope, out);
  }

  Jump run(const For& node, Scope& scope, Text& out) {
    return run_loop(node, evaluator_.evaluate(node.items, scope), /*nesting=*/0, scope, out);
  }

  Jump run_loop(const For& node, const Value& items, int nesting, const Scope& scope, Text& out) {
    const auto hooks = make_metered<Loop::Hooks>();
    if (node.condition) {
      hooks->admits = [&](const Value& item) {
        Scope inner(&scope);
        evaluator_.assign(node.target, item, inner);
        return evaluator_.evaluate(*node.condition, inner).is_true();
      };
    }
    if (node.is_recursive) {
      hooks->recurse = [&](const Value& inner_items) -> Value {
        Text inner_out;
        run_loop(node, inner_items, nesting + 1, scope, inner_out);
        return inner_out;
      };
    }
    const auto loop = make_metered<Loop>(items.iterated(), hooks, nesting);
    bool has_finished_pass = false;  // as in jinja2, a pass cut short by break or continue does not prevent `else`
    while (const std::optional<Value> item = loop->advance()) {
      Scope inner(&scope);
      inner.set(loop_name_, Value(loop));
      evaluator_.assign(node.target, *item, inner);
      const Jump jump = execute(node.body, inner, out);
      if (jump == Jump::kBreak) break;
      has_finished_pass = has_finished_pass || jump == Jump::kNone;
    }
    Scope inner(&scope);
    return has_finished_pass ? Jump::kNone : execute(node.otherwise, inner, out);
  }

  Jump run(const Capture& node, Scope& scope, Text& out) {
    Scope inner(&scope);
    Text captured;
    if (const Jump jump = execute(node.body, inner, captured); jump != Jump::kNone) return jump;
    inner.set(Text(Capture::kVariable), std::move(captured));
    const Value value = evaluator_.evaluate(node.value, inner);
    if (node.target) {
      evaluator_.assign(*node.target, value, scope);
    } else {
      append_str(out, value);
    }
    return Jump::kNone;
  }

  Jump run(const MacroDefinition& node, Scope& scope, Text& /*out*/) {
    scope.set(node.name, Value(make_metered<Macro>(*this, node, scope)));
    return Jump::kNone;
  }

  Jump run(const CallBlock& node, Scope& scope, Text& out) {
    Entries keywords;
    keywords.emplace_back(caller_name_, Value(make_metered<Macro>(*this, node.caller, scope)));
    append_str(out, evaluator_.call(node.call, scope, std::move(keywords)));
    return Jump::kNone;
  }

  Jump run(const With& node, Scope& scope, Text& out) {
    Scope inner(&scope);
    for (const auto& [target, value] : node.assignments)
      evaluator_.assign(target, evaluator_.evaluate(value, scope), inner);
    return execute(node.body, inner, out);
  }

  size_t max_output_bytes_;
  Evaluator evaluator_;
  Value loop_name_ = Text("loop");
  Value caller_name_ = Text("caller");
};

}  // namespace

Rendering render(const Body& body, const std::function<Entries()>& make_variables, const Limits& limits) {
  const Budget budget(limits);
  std::optional<Interpreter> interpreter;
  try {
    const Globals globals;
    const Scope global_scope(nullptr, globals.functions());
    Scope scope(&global_scope, make_variables());
    Text out;
    interpreter.emplace(limits.output_bytes).execute(body, scope, out);
    return {std::string(out.view()), {out.input_ranges().begin(), out.input_ranges().end()}};
  } catch (const RenderError& error) {
    const std::string message = interpreter ? at_line(interpreter->line(), error.what()) : error.what();
    if (dynamic_cast<const LimitError*>(&error) != nullptr) throw server::TemplateLimitError(message);
    throw server::TemplateError(message);
  }
}

}  // namespace outrider::jinja
