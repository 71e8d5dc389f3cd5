#include "engine/grammar/schema_keywords.h"

#include <algorithm>
#include <map>

namespace outrider::engine::grammar {
namespace {

constexpr uint8_t kSchemaForms = kObjectType | kBooleanType;

constexpr Keyword unsupported(uint8_t types) { return {.types = types, .is_supported = false}; }

// 0 for an unknown name.
uint8_t type_by_name(const JsonNode& name) {
  static const std::map<std::string_view, uint8_t> kTypes = {
      {"null", kNullType},     {"boolean", kBooleanType}, {"integer", kIntegerType}, {"number", kNumberTypes},
      {"string", kStringType}, {"array", kArrayType},     {"object", kObjectType}};
  const auto found = kTypes.find(name.text);
  return name.type == kStringType && found != kTypes.end() ? found->second : 0;
}

}  // namespace

const Keyword* find_keyword(std::string_view name) {
  static const std::map<std::string_view, Keyword> kKeywords = {
      {"$ref", {kStringType}},
      {"allOf", {kArrayType}},
      {"anyOf", {kArrayType}},
      {"oneOf", {kArrayType}},
      {"not", {kSchemaForms}},
      {"type", {kStringType | kArrayType}},
      {"enum", {kArrayType}},
      {"const", {}},

      {"minimum", {kNumberTypes, kNumberTypes}},
      {"maximum", {kNumberTypes, kNumberTypes}},
      {"exclusiveMinimum", {kNumberTypes | kBooleanType, kNumberTypes}},
      {"exclusiveMaximum", {kNumberTypes | kBooleanType, kNumberTypes}},
      {"multipleOf", {kNumberTypes, kNumberTypes}},

      {"minLength", {kIntegerType, kStringType}},
      {"maxLength", {kIntegerType, kStringType}},
      {"pattern", {kStringType, kStringType}},
      {"format", {kStringType, kStringType}},

      {"items", {kSchemaForms | kArrayType, kArrayType}},
      {"prefixItems", {kArrayType, kArrayType}},
      {"additionalItems", {kSchemaForms, kArrayType}},
      {"minItems", {kIntegerType, kArrayType}},
      {"maxItems", {kIntegerType, kArrayType}},

      {"properties", {kObjectType, kObjectType}},
      {"required", {kArrayType, kObjectType}},
      {"additionalProperties", {kSchemaForms, kObjectType}},
      {"patternProperties", {kObjectType, kObjectType}},
      {"propertyNames", {kSchemaForms, kObjectType}},
      {"minProperties", {kIntegerType, kObjectType}},
      {"maxProperties", {kIntegerType, kObjectType}},
      {"discriminator", {kAllTypes, kObjectType}},

      {"if", unsupported(kAllTypes)},  // without it, `then` and `else` mean nothing
      {"$dynamicRef", unsupported(kAllTypes)},
      {"$recursiveRef", unsupported(kAllTypes)},
      {"uniqueItems", unsupported(kArrayType)},
      {"contains", unsupported(kArrayType)},  // likewise for minContains and maxContains
      {"unevaluatedItems", unsupported(kArrayType)},
      {"unevaluatedProperties", unsupported(kObjectType)},
      {"dependencies", unsupported(kObjectType)},
      {"dependentRequired", unsupported(kObjectType)},
      {"dependentSchemas", unsupported(kObjectType)},
  };
  const auto found = kKeywords.find(name);
  return found == kKeywords.end() ? nullptr : &found->second;
}

bool is_well_formed(const JsonNode& keyword) {
  const uint8_t forms = find_keyword(keyword.key)->forms;
  const auto each_child = [&](bool (*test)(const JsonNode*)) {
    return std::all_of(keyword.children.begin(), keyword.children.end(), test);
  };
  if ((keyword.type & forms) == 0) return false;
  if (forms == kIntegerType) return keyword.number >= 0;
  if (keyword.key == "required") return each_child([](const JsonNode* key) { return key->type == kStringType; });
  if (keyword.key != "type") return true;
  return named_types(keyword) != 0 && each_child([](const JsonNode* name) { return type_by_name(*name) != 0; });
}

bool is_vacuous(const JsonNode& keyword) {
  if (keyword.type == kNullType) return keyword.key != "const";  // some generators write what is absent so
  if (keyword.key == "uniqueItems" || keyword.key == "not") return keyword.is_false();
  return keyword.key.starts_with("unevaluated") && keyword.is_true();
}

uint8_t named_types(const JsonNode& type) {
  uint8_t types = type_by_name(type);
  for (const JsonNode* name : type.children) types |= type_by_name(*name);
  return types;
}

}  // namespace outrider::engine::grammar
