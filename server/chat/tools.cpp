#include "server/chat/tools.h"

#include <set>

#include "server/chat/chat.h"
#include "server/chat/form.h"

namespace outrider::server::chat {
namespace {

using Json = nlohmann::ordered_json;

// Null if there is none.
const Json& member_of(const Json& object, std::string_view key) {
  static const Json none;
  const auto entry = object.find(key);
  return entry == object.end() ? none : *entry;
}

JsonTypes type_named(const Json& name) {
  if (name == "string") return kStringType;
  if (name == "number" || name == "integer") return kNumberType;
  if (name == "boolean") return kBooleanType;
  if (name == "array") return kArrayType;
  if (name == "object") return kObjectType;
  return name == "null" ? kNullType : kAnyType;
}

JsonTypes type_of(const Json& value) { return type_named(value.type_name()); }

// The types that a schema's parameters may have. References can form cycles and objects are searched from the start, so
// the work is limited; past that, a parameter may have any type.
class TypeFinder {
 public:
  TypeFinder(const Json& root, size_t num_schema_bytes) : root_(root), max_steps_(kStepsPerMember * num_schema_bytes) {}

  void add_parameters(const Json& schema, Tool& tool, int depth = 0) {
    if (!may_visit(schema, depth)) return;
    if (const Json& properties = member_of(schema, "properties"); properties.is_object()) {
      for (const auto& [key, property] : properties.get_ref<const Json::object_t&>()) {
        tool.parameter_types[key] |= types(property, 0);
      }
    }
    add_parameters(target(schema), tool, depth + 1);
    for (const char* keyword : {"allOf", "anyOf", "oneOf"}) {
      for (const Json& part : member_of(schema, keyword)) add_parameters(part, tool, depth + 1);
    }
  }

 private:
  static constexpr int kMaxDepth = 8;
  static constexpr size_t kStepsPerMember = 64;  // of a schema that is visited; passing over a key is one step

  bool may_visit(const Json& schema, int depth) {
    if (!schema.is_object() || depth == kMaxDepth || num_steps_ > max_steps_) return false;
    for (const Json& member : schema) num_steps_ += kStepsPerMember * (1 + member.size());
    return true;
  }

  // Not an object if the schema refers to nothing.
  const Json& target(const Json& schema) {
    const Json& reference = member_of(schema, "$ref");
    if (!reference.is_string()) return member_of(reference, "");
    std::string_view path = reference.get_ref<const std::string&>();
    if (!path.starts_with("#/")) return reference;
    num_steps_ += path.size();
    const Json* found = &root_;
    for (path.remove_prefix(1); !path.empty();) {
      const std::string_view key = path.substr(1, path.find('/', 1) - 1);
      num_steps_ += found->size();
      found = &member_of(*found, key);
      path.remove_prefix(1 + key.size());
    }
    return *found;
  }

  template <typename Function>
  static JsonTypes union_over(const Json& items, Function types_of) {
    JsonTypes all = 0;
    for (const Json& item : items) all |= types_of(item);  // a single value counts as a list of one
    return all == 0 ? kAnyType : all;
  }

  JsonTypes types(const Json& schema, int depth) {
    if (!may_visit(schema, depth)) return kAnyType;
    const auto inner_types = [&](const Json& part) { return types(part, depth + 1); };
    JsonTypes found = inner_types(target(schema)) & union_over(member_of(schema, "type"), type_named) &
                      union_over(member_of(schema, "enum"), type_of);
    if (schema.contains("const")) found &= type_of(schema["const"]);
    for (const char* keyword : {"anyOf", "oneOf"}) found &= union_over(member_of(schema, keyword), inner_types);
    for (const Json& part : member_of(schema, "allOf")) found &= inner_types(part);
    return member_of(schema, "nullable") == true ? found | kNullType : found;
  }

  const Json& root_;
  size_t max_steps_;
  size_t num_steps_ = 0;
};

// Arguments are always an object.
std::string arguments_schema(const Json& parameters) {
  if (!parameters.is_object()) return R"({"type":"object","properties":{},"additionalProperties":false})";
  Json schema = parameters;
  if (!schema.contains("$ref")) schema["type"] = "object";
  return schema.dump(-1, ' ', false, Json::error_handler_t::replace);
}

Tool read_tool(const Json& function) {
  const Json& name = member_of(function, "name");
  if (!name.is_string() || name.get_ref<const std::string&>().empty()) throw ChatError("A tool has no name");
  const Json& parameters = member_of(function, "parameters");
  Tool tool{.name = name.get<std::string>(),
            .schema = arguments_schema(parameters),
            .is_strict = member_of(function, "strict") == true};
  if (tool.name.size() > kMaxToolNameBytes) {
    throw ChatError("A tool's name is longer than " + std::to_string(kMaxToolNameBytes) + " bytes");
  }
  TypeFinder(parameters, tool.schema.size()).add_parameters(parameters, tool);
  return tool;
}

}  // namespace

std::vector<Tool> read_tools(const std::vector<Json>& declarations) {
  std::vector<Tool> tools;
  std::set<std::string> names;
  for (const Json& declaration : declarations) {
    Tool tool = read_tool(member_of(declaration, "function"));
    if (names.insert(tool.name).second) tools.push_back(std::move(tool));
  }
  return tools;
}

}  // namespace outrider::server::chat
