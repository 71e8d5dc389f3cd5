#include "engine/grammar/schema_reader.h"

#include <algorithm>
#include <utility>

#include "engine/formats/printable.h"
#include "engine/grammar/regex.h"
#include "engine/grammar/schema_keywords.h"

namespace outrider::engine::grammar {
namespace {

constexpr size_t kMaxReferenceDepth = 64;

template <typename Element>
bool is_among(const Element& element, const std::vector<Element>& list) {
  return std::find(list.begin(), list.end(), element) != list.end();
}

std::string percent_decoded(std::string_view text) {
  std::string result;
  for (size_t i = 0; i < text.size(); ++i) {
    const auto digit = [&](size_t at) {
      return at < text.size() ? hex_digit_value(static_cast<uint8_t>(text[at])) : -1;
    };
    const bool is_escape = text[i] == '%' && digit(i + 1) >= 0 && digit(i + 2) >= 0;
    result += is_escape ? static_cast<char>(digit(i + 1) * 16 + digit(i + 2)) : text[i];
    if (is_escape) i += 2;
  }
  return result;
}

// The pointer is empty or starts with a slash.
const JsonNode* follow_pointer(const JsonNode* node, std::string_view pointer) {
  for (size_t i = 0; node != nullptr && i < pointer.size();) {
    std::string key;
    for (++i; i < pointer.size() && pointer[i] != '/'; ++i) {
      const bool is_escape = pointer[i] == '~' && i + 1 < pointer.size();
      key += !is_escape ? pointer[i] : pointer[++i] == '1' ? '/' : '~';
    }
    node = node->find(key);
  }
  return node;
}

bool names_resource(const JsonNode& schema) {
  const JsonNode* id = schema.find("$id");
  return id != nullptr && id->type == kStringType && !id->text.starts_with('#');
}

bool allows_anything(const JsonNode& schema) {
  const auto is_keyword = [](const JsonNode* child) { return find_keyword(child->key) != nullptr; };
  return schema.is_true() ||
         (schema.type == kObjectType && std::none_of(schema.children.begin(), schema.children.end(), is_keyword));
}

// Of the types that the shape's keywords are about; all if there are none.
uint8_t suggested_types(const Shape& shape) {
  uint8_t types = 0;
  for (const auto& [name, nodes] : shape.keywords) {
    if (const uint8_t restricted = find_keyword(name)->types; restricted != kAllTypes) types |= restricted;
  }
  return (types & shape.types) == 0 ? shape.types : types & shape.types;
}

}  // namespace

SchemaReader::SchemaReader(std::string_view schema, bool is_strict, WorkLimit& work)
    : tree_(schema), is_strict_(is_strict), work_(work) {
  work.spend(8 * tree_.nodes().size());
  for (const JsonNode& node : tree_.nodes()) {
    if (node.type != kStringType) continue;
    if (node.key == "$anchor") anchors_.emplace("#" + node.text, node.parent);
    if (node.key == "$id") anchors_.emplace(node.text, node.parent);
  }
}

Shape SchemaReader::shape(const Terms& terms) {
  Shape shape;
  for (const Term& term : terms) {
    work_.spend(8 + shape.terms.size());
    if (term.role == Term::Role::kFits) {
      JsonNodes path;
      spread(*term.node, path, shape);
    } else if (!is_among(term, shape.terms)) {
      shape.terms.push_back(term);
      if (term.role == Term::Role::kEquals) restrict_values({term.node}, shape);
    }
  }
  for (const JsonNode* list : shape.all("enum")) restrict_values(list->children, shape);
  for (const JsonNode* value : shape.all("const")) restrict_values({value}, shape);
  restrict_types(shape);
  for (const char* name : {"oneOf", "anyOf"}) {
    for (const JsonNode* choice : shape.all(name)) {
      if (!is_among(Term{choice, Term::Role::kChosen}, shape.terms)) shape.open_choice = choice;
    }
  }
  if (shape.open_choice == nullptr) refuse_unsupported(shape);
  return shape;
}

// A schema that only points to others adds no term, so that all references to a definition share its rule.
void SchemaReader::spread(const JsonNode& schema, JsonNodes& path, Shape& shape) {
  work_.spend(8 + 4 * schema.children.size() + shape.terms.size());
  if (schema.is_true() || is_among(Term{&schema}, shape.terms)) return;
  if (schema.is_false()) {
    shape.types = 0;
    return shape.terms.push_back({&schema});
  }
  if (schema.type != kObjectType) return refuse(schema, "a schema must be an object or a boolean");
  if (is_among(&schema, path)) return refuse(schema, "it is defined as itself");
  if (path.size() == kMaxReferenceDepth) return refuse(schema, "too many references lead to it in a row");
  JsonNodes parts;
  for (const JsonNode* keyword : schema.children) {
    if (find_keyword(keyword->key) == nullptr || is_vacuous(*keyword)) continue;
    if (!is_well_formed(*keyword)) {
      refuse(*keyword, "its value is not valid for this keyword");
    } else if (keyword->key == "allOf") {
      parts.insert(parts.end(), keyword->children.begin(), keyword->children.end());
    } else if (keyword->key != "$ref") {
      read_keyword(*keyword, shape);
    } else if (const JsonNode* target = resolve(*keyword)) {
      parts.push_back(target);
    } else {
      refuse(*keyword, printable(keyword->text) + " is not in this schema, and other documents are never fetched");
    }
  }
  path.push_back(&schema);
  for (const JsonNode* part : parts) spread(*part, path, shape);
  path.pop_back();
}

void SchemaReader::read_keyword(const JsonNode& keyword, Shape& shape) {
  work_.spend(keyword.children.size());
  if (shape.terms.empty() || shape.terms.back() != Term{keyword.parent}) shape.terms.push_back({keyword.parent});
  shape.keywords[keyword.key].push_back(&keyword);
}

void SchemaReader::restrict_values(const JsonNodes& values, Shape& shape) {
  std::map<std::string, const JsonNode*> kept;
  for (const JsonNode* value : values) {
    std::string identity = value->identity();
    work_.spend(8 + identity.size() / 2);
    if (!shape.values || shape.values->contains(identity)) kept.emplace(std::move(identity), value);
  }
  shape.values = std::move(kept);
}

void SchemaReader::restrict_types(Shape& shape) {
  for (const JsonNode* type : shape.all("type")) {
    const JsonNode* nullable = type->parent->find("nullable");  // from OpenAPI
    shape.types &= named_types(*type) | (nullable != nullptr && nullable->is_true() ? kNullType : 0);
  }
  for (const JsonNode* negated : shape.all("not")) {
    if (allows_anything(*negated)) {
      shape.types = 0;
    } else {
      refuse(*negated, "'not' is supported only with an empty schema");
    }
  }
  if (shape.values) {
    std::erase_if(*shape.values, [&](const auto& entry) { return (entry.second->type & shape.types) == 0; });
    shape.types = 0;
    for (const auto& [identity, value] : *shape.values) shape.types |= value->type;
  }
  shape.written_types = shape.values || shape.has("type") ? shape.types : suggested_types(shape);
}

void SchemaReader::refuse_unsupported(const Shape& shape) const {
  for (const auto& [name, nodes] : shape.keywords) {
    const Keyword& keyword = *find_keyword(name);
    if (keyword.is_supported || (keyword.types & shape.written_types) == 0) continue;
    refuse(*nodes.front(), printable(name) + " is not supported");
  }
}

const JsonNode* SchemaReader::resolve(const JsonNode& reference) const {
  const std::string target = percent_decoded(reference.text);
  work_.spend(target.size());
  if (const auto anchor = anchors_.find(target); anchor != anchors_.end()) return anchor->second;
  const size_t hash = target.find('#');
  if (hash == std::string::npos || (hash + 1 < target.size() && target[hash + 1] != '/')) return nullptr;
  const std::string_view pointer = std::string_view(target).substr(hash + 1);
  if (hash > 0) {
    const auto resource = anchors_.find(target.substr(0, hash));
    return resource == anchors_.end() ? nullptr : follow_pointer(resource->second, pointer);
  }
  const JsonNode* resource = reference.parent;
  while (resource->parent != nullptr && !names_resource(*resource)) resource = resource->parent;
  return follow_pointer(resource, pointer);
}

Terms SchemaReader::member(const Shape& object, const std::string& key) {
  JsonNodes matched_patterns;
  for (const JsonNode* patterns : object.all("patternProperties")) {
    for (const JsonNode* entry : patterns->children) {
      work_.spend(1 + key.size());
      const Automaton* keys = keys_of(entry);
      if (keys != nullptr && keys->matches(key)) matched_patterns.push_back(entry);
    }
  }
  return member_terms(object, &key, matched_patterns);
}

Terms SchemaReader::other_member(const Shape& object, const JsonNodes& matched_patterns) {
  return member_terms(object, nullptr, matched_patterns);
}

Terms SchemaReader::member_terms(const Shape& object, const std::string* key, const JsonNodes& matched_patterns) {
  work_.spend(object.terms.size() * (1 + matched_patterns.size()));
  JsonNodes described = matched_patterns;
  for (const JsonNode* properties : object.all("properties")) {
    if (const JsonNode* property = key == nullptr ? nullptr : properties->find(*key)) described.push_back(property);
  }
  Terms terms;
  for (const JsonNode* schema : described) terms.push_back({schema});
  for (const JsonNode* others : object.all("additionalProperties")) {
    const auto is_sibling = [&](const JsonNode* schema) { return schema->parent->parent == others->parent; };
    if (std::none_of(described.begin(), described.end(), is_sibling)) terms.push_back({others});
  }
  return terms;
}

const Automaton* SchemaReader::keys_of(const JsonNode* pattern_entry) {
  const auto [entry, is_new] = key_patterns_.try_emplace(pattern_entry);
  std::optional<Automaton>& keys = entry->second;
  if (is_new) enforce(*pattern_entry, [&] { keys = texts_matching(pattern_entry->key, work_); });
  return keys ? &*keys : nullptr;
}

void SchemaReader::refuse(const JsonNode& keyword, const std::string& reason) const {
  if (is_strict_)
    throw GrammarError("the schema cannot be enforced at " + printable(keyword.pointer()) + ": " + reason);
}

void SchemaReader::enforce(const JsonNode& keyword, const std::function<void()>& action) const {
  try {
    action();
  } catch (const Unenforceable& error) {
    refuse(keyword, error.what());
  }
}

}  // namespace outrider::engine::grammar
