#include "engine/grammar/schema.h"

#include <algorithm>
#include <map>
#include <utility>

#include "engine/grammar/notation.h"
#include "engine/grammar/schema_choices.h"
#include "engine/grammar/schema_objects.h"
#include "engine/grammar/schema_reader.h"
#include "engine/grammar/schema_scalars.h"
#include "engine/grammar/text_rules.h"

namespace outrider::engine::grammar {
namespace {

// Each distinct shape is one rule. Rules wait in a list for their definitions, so a recursive schema needs no
// recursion.
class SchemaCompiler {
 public:
  SchemaCompiler(NetworkBuilder& builder, const Pattern& value)
      : builder_(builder), reader_(value.text, value.is_strict, builder.work()) {}

  RuleId compile(Style style) {
    const RuleId root = rule_for(reader_.root(), style);
    while (!pending_.empty()) {
      const Pending task = std::move(pending_.back());
      pending_.pop_back();
      const Speller speller(builder_, task.style);
      builder_.define_rule(task.rule, [&](NodeId end) { return value(task.shape, speller, end); });
    }
    return root;
  }

 private:
  struct Pending {
    RuleId rule;
    Style style;
    Shape shape;
  };

  RuleId rule_for(const Terms& terms, Style style) {
    builder_.work().spend(50);
    Shape shape = reader_.shape(terms);
    const auto [entry, is_new] = rules_.try_emplace({style, shape.terms});
    if (is_new) {
      entry->second = builder_.declare_rule();
      pending_.push_back({entry->second, style, std::move(shape)});
    }
    return entry->second;
  }

  NodeId value(const Shape& shape, const Speller& speller, NodeId next) {
    if (shape.open_choice != nullptr) return branches(shape, speller.style(), next);
    if (shape.values) return listed_value(shape, speller, next);
    const int types = speller.style() == Style::kXmlParameters ? shape.types & kObjectType : shape.written_types;
    std::vector<NodeId> options;
    if ((types & kNullType) != 0) options.push_back(builder_.text("null", next));
    if ((types & kBooleanType) != 0) options.push_back(builder_.one_text_of({"true", "false"}, next));
    if ((types & kNumberTypes) != 0) options.push_back(builder_.call(number_rule(shape), next));
    if ((types & kStringType) != 0) options.push_back(builder_.call(string_rule(shape, speller), next));
    if ((types & kArrayType) != 0) options.push_back(array(shape, nullptr, speller, next));
    if ((types & kObjectType) != 0) options.push_back(object(shape, nullptr, speller, next));
    return builder_.choice(options);
  }

  NodeId branches(const Shape& shape, Style style, NodeId next) {
    const JsonNode& choice = *shape.open_choice;
    if (choice.key == "oneOf" && reader_.is_strict() && !has_exclusive_branches(shape, reader_, builder_.work())) {
      reader_.refuse(choice, "a value could fit two branches of this oneOf; use anyOf, or give each a required const");
    }
    std::vector<NodeId> options;
    for (const JsonNode* branch : choice.children) {
      options.push_back(builder_.call(rule_for(shape.choosing(branch), style), next));
    }
    return builder_.choice(options);
  }

  NodeId listed_value(const Shape& shape, const Speller& speller, NodeId next) {
    const bool needs_object = speller.style() == Style::kXmlParameters;
    std::vector<NodeId> options;
    for (const auto& [identity, listed] : *shape.values) {
      if (listed->type == kObjectType) options.push_back(object(shape, listed, speller, next));
      if (listed->type == kArrayType && !needs_object) options.push_back(array(shape, listed, speller, next));
    }
    if (needs_object) return builder_.choice(options);
    std::vector<std::string> strings;
    std::vector<std::string> others;
    for (const JsonNode* scalar : scalar_values(shape, speller.possible_strings(), reader_, builder_.work())) {
      (scalar->type == kStringType ? strings : others).push_back(scalar->text);
    }
    if (!strings.empty()) options.push_back(speller.string_among(std::move(strings), next));
    if (!others.empty()) options.push_back(builder_.one_text_of(std::move(others), next));
    return builder_.choice(options);
  }

  // Equal numbers and strings share a rule, also between the schemas of a request's tools.
  [[nodiscard]] std::string shared_key(const char* kind, int variant, const std::string& signature) const {
    return kind + std::to_string(variant) + (reader_.is_strict() ? " strict " : " ") + signature;
  }

  RuleId number_rule(const Shape& shape) {
    const std::string key = shared_key("number", shape.types & kNumberTypes, scalar_signature(shape, kNumberTypes));
    return builder_.shared_rule(key, [&](NodeId end) {
      return one_text(builder_, number_texts(shape, reader_, builder_.work()), Pattern::kUnbounded, Encoding::kUtf8,
                      end);
    });
  }

  RuleId string_rule(const Shape& shape, const Speller& speller) {
    const std::string key =
        shared_key("string", static_cast<int>(speller.style()), scalar_signature(shape, kStringType));
    return builder_.shared_rule(key, [&](NodeId end) {
      const Automaton texts = string_texts(shape, speller.possible_strings(), reader_, builder_.work());
      return speller.string(texts, shape.max_count("maxLength"), end);
    });
  }

  // If `listed` is not null, it is the only array to allow.
  NodeId array(const Shape& shape, const JsonNode* listed, const Speller& speller, NodeId next) {
    ArrayLayout layout{.min_items = shape.min_count("minItems"), .max_items = shape.max_count("maxItems")};
    const int num_described = listed == nullptr ? shape.num_prefix_items() : static_cast<int>(listed->children.size());
    if (listed != nullptr) {
      layout.min_items = std::max(layout.min_items, num_described);
      if (layout.max_items == Pattern::kUnbounded || layout.max_items > num_described) layout.max_items = num_described;
    }
    for (int i = 0; i <= num_described; ++i) {
      Terms terms = shape.item(i);
      if (listed != nullptr && i < num_described) terms.push_back({listed->children[i], Term::Role::kEquals});
      layout.items.push_back(rule_for(terms, speller.inner_style()));
    }
    return speller.array(layout, next);
  }

  NodeId object(const Shape& shape, const JsonNode* listed, const Speller& speller, NodeId next) {
    const auto value_rules = [&](const Terms& terms) { return rule_for(terms, speller.inner_style()); };
    return speller.object(lay_out_object(shape, listed, speller, value_rules, reader_, builder_), next);
  }

  NetworkBuilder& builder_;
  SchemaReader reader_;
  std::map<std::pair<Style, Terms>, RuleId> rules_;
  std::vector<Pending> pending_;
};

Style outer_style(Notation notation) {
  if (notation == Notation::kXmlParameters) return Style::kXmlParameters;
  return notation == Notation::kGemma ? Style::kGemma : Style::kJson;
}

}  // namespace

RuleId add_schema(NetworkBuilder& builder, const Pattern& value) {
  const RuleId root = SchemaCompiler(builder, value).compile(outer_style(value.notation));
  if (value.is_strict) builder.expect_matches(root, "no value can fit the schema");
  return root;
}

}  // namespace outrider::engine::grammar
