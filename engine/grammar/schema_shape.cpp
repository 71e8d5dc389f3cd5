#include <algorithm>
#include <limits>
#include <set>

#include "engine/grammar/schema_reader.h"

namespace outrider::engine::grammar {
namespace {

int to_count(const JsonNode& keyword) {
  return static_cast<int>(std::min<double>(keyword.number, std::numeric_limits<int>::max()));
}

// The list of schemas for an array's first items, in the same schema as this keyword. Older drafts call it `items`.
const JsonNode* prefix_beside(const JsonNode& keyword) {
  for (const char* name : {"prefixItems", "items"}) {
    const JsonNode* prefix = keyword.parent->find(name);
    if (prefix != nullptr && prefix->type == kArrayType) return prefix;
  }
  return nullptr;
}

std::vector<std::string> without_repeats(std::vector<std::string> keys) {
  std::set<std::string> seen;
  std::erase_if(keys, [&](const std::string& key) { return !seen.insert(key).second; });
  return keys;
}

}  // namespace

const JsonNodes& Shape::all(std::string_view keyword) const {
  static const JsonNodes kNone;
  const auto found = keywords.find(keyword);
  return found == keywords.end() ? kNone : found->second;
}

int Shape::min_count(std::string_view keyword) const {
  int count = 0;
  for (const JsonNode* limit : all(keyword)) count = std::max(count, to_count(*limit));
  return count;
}

int Shape::max_count(std::string_view keyword) const {
  int count = std::numeric_limits<int>::max();
  for (const JsonNode* limit : all(keyword)) count = std::min(count, to_count(*limit));
  return count == std::numeric_limits<int>::max() ? Pattern::kUnbounded : count;
}

Terms Shape::choosing(const JsonNode* branch) const {
  Terms result = terms;
  result.insert(result.end(), {{open_choice, Term::Role::kChosen}, {branch}});
  return result;
}

std::vector<std::string> Shape::required_keys() const {
  std::vector<std::string> keys;
  for (const JsonNode* list : all("required")) {
    for (const JsonNode* key : list->children) keys.push_back(key->text);
  }
  for (const JsonNode* discriminator : all("discriminator")) {
    if (const JsonNode* key = discriminator->find("propertyName")) keys.push_back(key->text);
  }
  return without_repeats(std::move(keys));
}

std::vector<std::string> Shape::named_keys() const {
  std::vector<std::string> keys;
  for (const JsonNode* properties : all("properties")) {
    for (const JsonNode* property : properties->children) keys.push_back(property->key);
  }
  for (std::string& key : required_keys()) keys.push_back(std::move(key));
  return without_repeats(std::move(keys));
}

bool Shape::invites_other_keys() const {
  const JsonNodes& others = all("additionalProperties");
  if (others.empty()) return !has("properties") && !has("patternProperties");
  return std::none_of(others.begin(), others.end(), [](const JsonNode* schema) { return schema->is_false(); });
}

int Shape::num_prefix_items() const {
  size_t count = 0;
  for (const char* name : {"prefixItems", "items"}) {
    for (const JsonNode* list : all(name))
      count = std::max(count, list->type == kArrayType ? list->children.size() : 0);
  }
  return static_cast<int>(count);
}

Terms Shape::item(int index) const {
  Terms result;
  for (const std::string_view name : {"prefixItems", "items", "additionalItems"}) {
    for (const JsonNode* keyword : all(name)) {
      const JsonNode* prefix = prefix_beside(*keyword);
      const bool is_in_prefix = prefix != nullptr && index < std::ssize(prefix->children);
      const bool is_for_the_rest = name == "items" || (prefix != nullptr && prefix->key == "items");
      if (keyword == prefix && is_in_prefix) result.push_back({prefix->children[index]});
      if (keyword->type != kArrayType && !is_in_prefix && is_for_the_rest) result.push_back({keyword});
    }
  }
  return result;
}

}  // namespace outrider::engine::grammar
