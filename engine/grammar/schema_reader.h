// What a JSON Schema says about one value, with its references and combinations resolved.
#pragma once

#include <compare>
#include <cstdint>
#include <functional>
#include <map>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "engine/grammar/automaton.h"
#include "engine/grammar/json_tree.h"

namespace outrider::engine::grammar {

// One condition on a value.
struct Term {
  enum class Role : uint8_t {
    kFits,    // the node is a schema
    kEquals,  // the node is a value
    kChosen,  // the node is an anyOf or oneOf, one of whose branches is among the terms
  };

  const JsonNode* node = nullptr;
  Role role = Role::kFits;

  auto operator<=>(const Term&) const = default;
};
using Terms = std::vector<Term>;
using JsonNodes = std::vector<const JsonNode*>;

// All the conditions on one value.
struct Shape {
  Terms terms;  // with $ref and allOf spread out
  // Those of all the terms' schemas that are well formed and bear on the value.
  std::map<std::string_view, JsonNodes> keywords;
  uint8_t types = kAllTypes;
  // Fewer where no type is given and the keywords suggest one: `properties` alone means an object.
  uint8_t written_types = kAllTypes;
  std::optional<std::map<std::string, const JsonNode*>> values;  // of enum and const, by identity
  const JsonNode* open_choice = nullptr;                         // an anyOf or oneOf that is still to be made

  [[nodiscard]] const JsonNodes& all(std::string_view keyword) const;
  [[nodiscard]] bool has(std::string_view keyword) const { return keywords.contains(keyword); }
  // The strictest of a count's limits: 0, or Pattern::kUnbounded, without any.
  [[nodiscard]] int min_count(std::string_view keyword) const;
  [[nodiscard]] int max_count(std::string_view keyword) const;
  // The terms once this branch of the open choice is taken.
  [[nodiscard]] Terms choosing(const JsonNode* branch) const;

  [[nodiscard]] std::vector<std::string> required_keys() const;
  // Those of `properties`, in order, and then other required ones.
  [[nodiscard]] std::vector<std::string> named_keys() const;
  // An object whose keys are described gets others only if the schema says so.
  [[nodiscard]] bool invites_other_keys() const;
  [[nodiscard]] int num_prefix_items() const;
  [[nodiscard]] Terms item(int index) const;
};

class SchemaReader {
 public:
  SchemaReader(std::string_view schema, bool is_strict, WorkLimit& work);

  [[nodiscard]] bool is_strict() const { return is_strict_; }
  [[nodiscard]] Terms root() const { return {{&tree_.root()}}; }
  [[nodiscard]] Shape shape(const Terms& terms);

  [[nodiscard]] Terms member(const Shape& object, const std::string& key);
  // For a key that no `properties` names, and that matches just these entries of `patternProperties`.
  [[nodiscard]] Terms other_member(const Shape& object, const JsonNodes& matched_patterns);
  // The keys that an entry of `patternProperties` is for. Null if it is left out.
  [[nodiscard]] const Automaton* keys_of(const JsonNode* pattern_entry);

  // Throws GrammarError with the keyword's place, unless the schema is not strict.
  void refuse(const JsonNode& keyword, const std::string& reason) const;
  // Turns Unenforceable into a refusal.
  void enforce(const JsonNode& keyword, const std::function<void()>& action) const;

 private:
  void spread(const JsonNode& schema, JsonNodes& path, Shape& shape);
  void read_keyword(const JsonNode& keyword, Shape& shape);
  void restrict_types(Shape& shape);
  void restrict_values(const JsonNodes& values, Shape& shape);
  void refuse_unsupported(const Shape& shape) const;
  [[nodiscard]] const JsonNode* resolve(const JsonNode& reference) const;
  [[nodiscard]] Terms member_terms(const Shape& object, const std::string* key, const JsonNodes& matched_patterns);

  JsonTree tree_;
  bool is_strict_;
  WorkLimit& work_;
  std::map<std::string, const JsonNode*> anchors_;  // by the reference that names them
  std::map<const JsonNode*, std::optional<Automaton>> key_patterns_;
};

}  // namespace outrider::engine::grammar
