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

// The types that a schema's parameters may have. References can form cycles, so the work on each is limited.
class TypeFinder {
 public:
  explicit TypeFinder(const Json& root) : root_(root) {}

  void add_parameters(const Json& schema, Tool& tool) {
    if (!schema.is_object() || !visited_.insert(&schema).second || visited_.size() > kMaxVisits) return;
    if (const Json& properties = member_of(schema, "properties"); properties.is_object()) {
      for (const auto& [key, property] : properties.get_ref<const Json::object_t&>()) {
        num_visits_ = 0;
        tool.parameter_types[key] |= types(property);
      }
    }
    add_parameters(target(schema), tool);
    for (const char* keyword : {"allOf", "anyOf", "oneOf"}) {
      for (const Json& part : member_of(schema, keyword)) add_parameters(part, tool);
    }
  }

 private:
  static constexpr size_t kMaxVisits = 256;

  [[nodiscard]] const Json& target(const Json& schema) const {
    const Json& reference = member_of(schema, "$ref");
    if (!reference.is_string() || !reference.get_ref<const std::string&>().starts_with("#/")) return reference;
    try {
      return root_.at(Json::json_pointer(reference.get_ref<const std::string&>().substr(1)));
    } catch (const Json::exception&) {
      return reference;  // no schema, so it limits nothing
    }
  }

  template <typename Function>
  static JsonTypes union_over(const Json& items, Function types_of) {
    JsonTypes all = 0;
    for (const Json& item : items) all |= types_of(item);  // a single value counts as a list of one
    return all == 0 ? kAnyType : all;
  }

  JsonTypes types(const Json& schema) {
    if (!schema.is_object() || ++num_visits_ > kMaxVisits) return kAnyType;
    JsonTypes found = types(target(schema)) & union_over(member_of(schema, "type"), type_named) &
                      union_over(member_of(schema, "enum"), type_of);
    if (schema.contains("const")) found &= type_of(schema["const"]);
    for (const char* keyword : {"anyOf", "oneOf"}) {
      found &= union_over(member_of(schema, keyword), [this](const Json& part) { return types(part); });
    }
    for (const Json& part : member_of(schema, "allOf")) found &= types(part);
    return member_of(schema, "nullable") == true ? found | kNullType : found;
  }

  const Json& root_;
  std::set<const Json*> visited_;
  size_t num_visits_ = 0;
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
  TypeFinder(parameters).add_parameters(parameters, tool);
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
