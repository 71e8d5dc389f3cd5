#include "server/api/answer_format.h"

#include "server/api/error.h"

namespace outrider::server::api {
namespace {

engine::Pattern read_schema(const Field& schema) { return engine::Pattern::value(to_text(schema.object())); }

std::optional<engine::Pattern> read_format(const Field& format) {
  const std::string type = format["type"].string_or("text");
  if (type == "text") return std::nullopt;
  if (type != "json_object" && type != "json_schema") format["type"].refuse("must be text, json_object or json_schema");
  for (const Field& schema : {format["json_schema"]["schema"], format["schema"]}) {
    if (schema) return read_schema(schema);
  }
  if (type == "json_schema") format.refuse("has no schema");
  return engine::Pattern::value(R"({"type": "object"})");
}

}  // namespace

AnswerFormat read_answer_format(const Field& body, const Field& format) {
  AnswerFormat result;
  const auto take = [&result](const Field& field, engine::Pattern pattern) {
    if (result.pattern) field.refuse("cannot be used together with '" + result.field + "'");
    result = {std::move(pattern), field.path()};
  };
  if (const Field grammar = body["grammar"]; !grammar.string_or("").empty()) {
    if (const Field lazy = body["grammar_lazy"]; lazy.boolean_or(false)) lazy.refuse_unsupported();
    take(grammar, engine::Pattern::gbnf(grammar.string()));
  }
  if (const Field schema = body["json_schema"]) take(schema, read_schema(schema));
  if (std::optional<engine::Pattern> pattern = read_format(format)) take(format, std::move(*pattern));
  return result;
}

std::shared_ptr<const engine::ConstraintSource> compile_rules(const Service& service, const engine::ReplyRules& rules,
                                                              const std::string& field) {
  try {
    return service.grammars->compile(rules);
  } catch (const engine::GrammarError& error) {
    const std::string complaint = std::string("cannot be enforced: ") + error.what();
    throw field.empty() ? ApiError(400, "The shape of the reply " + complaint) : ApiError::bad_field(field, complaint);
  }
}

}  // namespace outrider::server::api
