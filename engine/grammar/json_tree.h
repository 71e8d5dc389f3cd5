// A schema's JSON. Unlike the library's, its objects keep their order and are quick to search, and a value knows its
// place.
#pragma once

#include <cstdint>
#include <deque>
#include <map>
#include <string>
#include <string_view>
#include <vector>

namespace outrider::engine::grammar {

// Sets of these are bit masks.
enum JsonType : uint8_t {
  kNullType = 1,
  kBooleanType = 2,
  kIntegerType = 4,
  kFractionType = 8,  // any other number
  kStringType = 16,
  kArrayType = 32,
  kObjectType = 64,
  kNumberTypes = kIntegerType | kFractionType,
  kAllTypes = 127,
};

struct JsonNode {
  JsonType type = kNullType;
  std::string text;  // a string's content, or another scalar as JSON, with numbers as to_decimal writes them
  double number = 0;
  std::vector<const JsonNode*> children;
  std::map<std::string_view, const JsonNode*> children_by_key;
  const JsonNode* parent = nullptr;
  std::string key;  // in its parent; in an array, the index

  // Null if there is none.
  [[nodiscard]] const JsonNode* find(std::string_view name) const;
  [[nodiscard]] bool is_true() const { return type == kBooleanType && text == "true"; }
  [[nodiscard]] bool is_false() const { return type == kBooleanType && text == "false"; }
  // Such as #/properties/name.
  [[nodiscard]] std::string pointer() const;
  // The same for equal values, and for no others.
  [[nodiscard]] std::string identity() const;
};

class JsonTree {
 public:
  // Throws GrammarError.
  explicit JsonTree(std::string_view text);
  JsonTree(const JsonTree&) = delete;
  JsonTree& operator=(const JsonTree&) = delete;

  [[nodiscard]] const JsonNode& root() const { return nodes_.front(); }
  [[nodiscard]] const std::deque<JsonNode>& nodes() const { return nodes_; }

 private:
  std::deque<JsonNode> nodes_;
};

}  // namespace outrider::engine::grammar
