#include "server/chat/jinja/parser.h"

#include <algorithm>
#include <initializer_list>

#include "server/chat/jinja/expression_parser.h"
#include "server/chat/template_error.h"

namespace outrider::jinja {
namespace {

constexpr size_t kMaxSourceBytes = size_t{1} << 20U;

// Each parse_<tag> starts after the tag's name, and stops before the last %}.
class Parser : private ExpressionParser {
 public:
  using ExpressionParser::ExpressionParser;

  // Stops before the name of the first of `closers`; with none, at the end of the template.
  Body parse_until(std::initializer_list<std::string_view> closers) {
    const Level level(*this);
    Body body;
    while (peek().kind != Token::Kind::kEnd) {
      const Token& token = next();
      if (token.kind == Token::Kind::kText) {
        body.push_back({token.line, Print{constant(Text(token.text))}});
      } else if (token.kind == Token::Kind::kPrintBegin) {
        body.push_back({token.line, Print{parse_tuple()}});
        expect(Token::Kind::kPrintEnd, "'}}'");
      } else if (std::any_of(closers.begin(), closers.end(), [&](std::string_view closer) { return at(closer); })) {
        return body;
      } else {
        body.push_back({token.line, parse_tag()});
        expect(Token::Kind::kTagEnd, "'%}'");
      }
    }
    if (closers.size() > 0) throw_expected("'" + std::string(*std::rbegin(closers)) + "'");
    return body;
  }

 private:
  Body parse_block(std::initializer_list<std::string_view> closers) {
    accept(":");
    expect(Token::Kind::kTagEnd, "'%}'");
    return parse_until(closers);
  }

  Body parse_last_block(std::string_view closer) {
    Body body = parse_block({closer});
    next();
    return body;
  }

  decltype(Statement::node) parse_tag() {
    const Token& tag = expect(Token::Kind::kName, "a tag's name");
    if (tag.text == "if") return parse_if();
    if (tag.text == "for") return parse_for();
    if (tag.text == "set") return parse_set();
    if (tag.text == "filter")
      return parse_capture(std::nullopt, parse_filter(variable(Capture::kVariable)), "endfilter");
    if (tag.text == "macro") return parse_macro();
    if (tag.text == "call") return parse_call();
    if (tag.text == "with") return parse_with();
    if (tag.text == "generation") return With{{}, parse_last_block("endgeneration")};
    if (tag.text == "block") return parse_named_block();
    if (tag.text == "print") return Print{parse_expression()};
    if (tag.text != "break" && tag.text != "continue") throw_at_line(tag.line, "unexpected tag '" + tag.text + "'");
    if (!in_loop_) throw_at_line(tag.line, "'" + tag.text + "' is outside a loop");
    return tag.text == "break" ? Jump::kBreak : Jump::kContinue;
  }

  Body parse_else(std::string_view closer) {
    if (accept("else")) return parse_last_block(closer);
    expect(closer);
    return {};
  }

  If parse_if() {
    If node;
    do {
      node.branches.push_back({parse_tuple(/*with_condition=*/false), parse_block({"elif", "else", "endif"})});
    } while (accept("elif"));
    node.otherwise = parse_else("endif");
    return node;
  }

  For parse_for() {
    For node{.target = parse_target()};
    expect("in");
    node.items = parse_tuple(/*with_condition=*/false);
    if (accept("if")) node.condition = parse_expression();
    node.is_recursive = accept("recursive");
    const bool was_in_loop = std::exchange(in_loop_, true);
    node.body = parse_block({"else", "endfor"});
    in_loop_ = was_in_loop;
    node.otherwise = parse_else("endfor");
    return node;
  }

  decltype(Statement::node) parse_set() {
    Expression target = parse_target();
    if (accept("=")) return Assignment{std::move(target), parse_tuple()};
    return parse_capture(std::move(target), variable(Capture::kVariable), "endset");
  }

  Capture parse_capture(std::optional<Expression> target, Expression value, std::string_view closer) {
    while (accept("|")) value = parse_filter(std::move(value));
    return {std::move(target), std::move(value), parse_last_block(closer)};
  }

  void parse_parameters(MacroDefinition& macro) {
    expect("(");
    while (!accept(")")) {
      if (!macro.parameters.empty()) expect(",");
      macro.parameters.push_back({expect_name()});
      if (accept("=")) macro.parameters.back().fallback = parse_expression();
    }
  }

  void parse_macro_body(MacroDefinition& macro, std::string_view closer) {
    const size_t start = position();
    const bool was_in_loop = std::exchange(in_loop_, false);
    macro.body = parse_last_block(closer);
    in_loop_ = was_in_loop;
    macro.uses_varargs = mentions_since(start, "varargs");
    macro.uses_kwargs = mentions_since(start, "kwargs");
  }

  MacroDefinition parse_macro() {
    MacroDefinition macro{.name = expect_name()};
    parse_parameters(macro);
    parse_macro_body(macro, "endmacro");
    return macro;
  }

  CallBlock parse_call() {
    CallBlock node{.caller = {.name = Text("caller")}};
    if (at("(")) parse_parameters(node.caller);
    node.call = parse_expression();
    if (node.call.kind != Expression::Kind::kCall) throw_expected("a call");
    parse_macro_body(node.caller, "endcall");
    return node;
  }

  With parse_with() {
    With node;
    while (peek().kind != Token::Kind::kTagEnd) {
      if (!node.assignments.empty()) expect(",");
      Expression target = parse_target();
      expect("=");
      node.assignments.push_back({std::move(target), parse_expression()});
    }
    node.body = parse_last_block("endwith");
    return node;
  }

  // No template can extend another, so a block is rendered where it stands.
  With parse_named_block() {
    const Value name = expect_name();
    accept("scoped");
    With node{{}, parse_last_block("endblock")};
    accept(name.view());
    return node;
  }

  bool in_loop_ = false;
};

}  // namespace

Body parse(std::string_view source) {
  if (source.size() > kMaxSourceBytes) throw server::TemplateError("the template is larger than 1 MiB");
  return Parser(tokenize(source)).parse_until({});
}

}  // namespace outrider::jinja
