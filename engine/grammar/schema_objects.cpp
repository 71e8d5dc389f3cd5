#include "engine/grammar/schema_objects.h"

#include <algorithm>
#include <set>
#include <utility>

#include "engine/grammar/schema_scalars.h"

namespace outrider::engine::grammar {
namespace {

class ObjectPlanner {
 public:
  ObjectPlanner(const Shape& shape, const Speller& speller, const ValueRules& value_rules, SchemaReader& reader,
                NetworkBuilder& builder)
      : shape_(shape),
        speller_(speller),
        value_rules_(value_rules),
        reader_(reader),
        builder_(builder),
        work_(builder.work()) {
    read_property_names();
    // A reply's members keep the schema's order, which callers use to make a model reason before it answers. A call's
    // arguments come in whatever order the model likes.
    layout_.prefers_any_order = speller.style() != Style::kJson || !reader.is_strict();
  }

  ObjectLayout for_schema() {
    const std::vector<std::string> required = shape_.required_keys();
    const std::set<std::string> is_required(required.begin(), required.end());
    const std::vector<std::string> keys = shape_.named_keys();
    for (const std::string& key : keys) add_member(key, reader_.member(shape_, key), is_required.contains(key));
    if (shape_.invites_other_keys() || shape_.has("patternProperties")) {
      reader_.enforce(keyword_for_other_keys(), [&] { add_other_members(keys); });
    }
    limit_count(static_cast<int>(required.size()));
    return std::move(layout_);
  }

  ObjectLayout for_value(const JsonNode& value) {
    for (const JsonNode* member : value.children) {
      Terms terms = reader_.member(shape_, member->key);
      terms.push_back({member, Term::Role::kEquals});
      add_member(member->key, terms, /*is_required=*/true);
    }
    for (const std::string& key : shape_.required_keys()) {
      if (value.find(key) == nullptr) add_impossible_member(/*is_required=*/true);
    }
    limit_count(static_cast<int>(value.children.size()));
    return std::move(layout_);
  }

 private:
  // The keys that match the same entries of patternProperties.
  struct KeyClass {
    Automaton keys;
    JsonNodes patterns;
  };

  void read_property_names() {
    Terms terms;
    for (const JsonNode* schema : shape_.all("propertyNames")) terms.push_back({schema});
    if (terms.empty()) return;
    const Shape names = reader_.shape(terms);
    if (names.open_choice != nullptr) reader_.refuse(*names.open_choice, "a choice is not supported in propertyNames");
    max_key_characters_ = names.max_count("maxLength");
    if (!names.values && (names.types & kStringType) != 0) {
      allowed_keys_ = string_texts(names, any_text(), reader_, work_);
      return;
    }
    std::vector<std::string> keys;
    for (const JsonNode* key : names.values ? scalar_values(names, any_text(), reader_, work_) : JsonNodes()) {
      if (key->type == kStringType) keys.push_back(key->text);
    }
    reader_.enforce(*terms.front().node, [&] { allowed_keys_ = texts_among(keys, work_); });
  }

  void add_member(const std::string& key, const Terms& terms, bool is_required) {
    const bool is_too_long =
        max_key_characters_ != Pattern::kUnbounded && std::ssize(to_characters(key)) > max_key_characters_;
    if (is_too_long || !allowed_keys_.matches(key)) return add_impossible_member(is_required);
    const RuleId value = value_rules_(terms);
    layout_.members.push_back(
        {builder_.rule([&](NodeId end) { return speller_.member(key, value, end); }), is_required});
  }

  void add_impossible_member(bool is_required) { layout_.members.push_back({builder_.declare_rule(), is_required}); }

  // The one to blame. Without any, the keys are too simple to fail.
  [[nodiscard]] const JsonNode& keyword_for_other_keys() const {
    for (const char* name : {"patternProperties", "propertyNames", "additionalProperties", "required"}) {
      if (shape_.has(name)) return *shape_.all(name).front();
    }
    return *reader_.root().front().node;
  }

  void add_other_members(const std::vector<std::string>& named_keys) {
    Automaton keys = intersection(speller_.possible_keys(), allowed_keys_, work_);
    if (!named_keys.empty()) keys = intersection(keys, complement(texts_among(named_keys, work_)), work_);
    std::vector<KeyClass> classes = {{.keys = std::move(keys)}};
    for (const JsonNode* patterns : shape_.all("patternProperties")) {
      for (const JsonNode* entry : patterns->children) classes = split(std::move(classes), entry);
    }
    for (const KeyClass& key_class : classes) {
      if (key_class.patterns.empty() && !shape_.invites_other_keys()) continue;
      const RuleId value = value_rules_(reader_.other_member(shape_, key_class.patterns));
      layout_.other_members.push_back(
          builder_.rule([&](NodeId end) { return speller_.member(key_class.keys, max_key_characters_, value, end); }));
    }
  }

  std::vector<KeyClass> split(std::vector<KeyClass> classes, const JsonNode* pattern_entry) {
    const Automaton* matching = reader_.keys_of(pattern_entry);
    if (matching == nullptr) return classes;
    const Automaton others = complement(*matching);
    std::vector<KeyClass> parts;
    for (KeyClass& whole : classes) {
      parts.push_back({intersection(whole.keys, others, work_), whole.patterns});
      whole.patterns.push_back(pattern_entry);
      parts.push_back({intersection(whole.keys, *matching, work_), std::move(whole.patterns)});
    }
    std::erase_if(parts, [](const KeyClass& part) { return part.keys.is_empty(); });
    return parts;
  }

  // Limits that hold anyway are left out, since counting costs a copy of the members for each count.
  void limit_count(int num_required) {
    constexpr int kMaxCountedMembers = 1000;
    const int min_members = shape_.min_count("minProperties");
    const int max_members = shape_.max_count("maxProperties");
    const bool has_others = !layout_.other_members.empty();
    if (min_members > num_required) {
      if (has_others && min_members > num_required + 1) {
        reader_.refuse(*shape_.all("minProperties").front(), "keys that the schema does not name could repeat");
      } else {
        layout_.min_members = std::min(min_members, static_cast<int>(layout_.members.size()) + 1);
      }
    }
    if (max_members != Pattern::kUnbounded && (has_others || max_members < std::ssize(layout_.members))) {
      if (max_members > kMaxCountedMembers) {
        reader_.refuse(*shape_.all("maxProperties").front(), "more than 1000 members cannot be counted");
      } else {
        layout_.max_members = max_members;
      }
    }
  }

  const Shape& shape_;
  const Speller& speller_;
  const ValueRules& value_rules_;
  SchemaReader& reader_;
  NetworkBuilder& builder_;
  WorkLimit& work_;
  Automaton allowed_keys_ = any_text();
  int max_key_characters_ = Pattern::kUnbounded;
  ObjectLayout layout_;
};

}  // namespace

ObjectLayout lay_out_object(const Shape& shape, const JsonNode* value, const Speller& speller,
                            const ValueRules& value_rules, SchemaReader& reader, NetworkBuilder& builder) {
  ObjectPlanner planner(shape, speller, value_rules, reader, builder);
  return value == nullptr ? planner.for_schema() : planner.for_value(*value);
}

}  // namespace outrider::engine::grammar
