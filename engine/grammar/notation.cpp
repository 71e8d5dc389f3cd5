#include "engine/grammar/notation.h"

#include <algorithm>
#include <utility>

#include "engine/grammar/regex.h"
#include "engine/grammar/text_rules.h"

namespace outrider::engine::grammar {
namespace {

constexpr const char* kGemmaQuote = R"(<|"|>)";
constexpr const char* kParameterStart = "<parameter=";
constexpr const char* kParameterEnd = "</parameter>";

}  // namespace

Style Speller::inner_style() const {
  if (style_ == Style::kXmlParameters) return Style::kXmlValue;
  return style_ == Style::kXmlValue ? Style::kJsonInXml : style_;
}

const Automaton& Speller::possible_strings() const {
  WorkLimit work;
  static const Automaton kInJson = any_text();
  static const Automaton kInGemma = texts_without({kGemmaQuote}, work);
  // A line break comes before the value, so its start counts as a line's.
  static const Automaton kInXml = complement(texts_matching(std::string("(^|\n)") + kParameterEnd, work));
  return is_json() ? kInJson : style_ == Style::kGemma ? kInGemma : kInXml;
}

Automaton Speller::possible_keys() const {
  if (quotes_keys()) return any_text();
  return texts_matching(style_ == Style::kGemma ? R"(^[^\x00-\x20"',:<>[\]{}]+$)" : R"(^[^\x00-\x20<>]+$)",
                        builder_.work());
}

NodeId Speller::string(const Automaton& texts, int max_characters, NodeId next) const {
  if (is_json()) {
    return builder_.text("\"",
                         one_text(builder_, texts, max_characters, Encoding::kJsonString, builder_.text("\"", next)));
  }
  const std::string_view quote = style_ == Style::kGemma ? kGemmaQuote : "";
  return builder_.spelled(quote,
                          one_text(builder_, texts, max_characters, Encoding::kUtf8, builder_.spelled(quote, next)));
}

NodeId Speller::string_among(std::vector<std::string> texts, NodeId next) const {
  if (is_json()) std::transform(texts.begin(), texts.end(), texts.begin(), json_quoted);
  const std::string_view quote = style_ == Style::kGemma ? kGemmaQuote : "";
  return builder_.spelled(quote, builder_.one_text_of(std::move(texts), builder_.spelled(quote, next)));
}

NodeId Speller::member(const std::string& key, RuleId value, NodeId next) const {
  next = builder_.text(quotes_keys() ? json_quoted(key) : key, after_key(value, next));
  return style_ == Style::kXmlParameters ? builder_.spelled(kParameterStart, next) : next;
}

NodeId Speller::member(const Automaton& keys, int max_characters, RuleId value, NodeId next) const {
  next = after_key(value, next);
  if (quotes_keys()) return Speller(builder_, Style::kJson).string(keys, max_characters, next);
  next = one_text(builder_, keys, max_characters, Encoding::kUtf8, next);
  return style_ == Style::kXmlParameters ? builder_.spelled(kParameterStart, next) : next;
}

NodeId Speller::after_key(RuleId value, NodeId next) const {
  if (style_ != Style::kXmlParameters) return builder_.text(":", space(builder_.call(value, next)));
  return builder_.spelled(">\n",
                          builder_.call(value, builder_.spelled(std::string("\n") + kParameterEnd + "\n", next)));
}

// Enough for any usual layout, and too little to go on for ever.
NodeId Speller::space(NodeId next) const {
  constexpr int kMaxIndent = 40;
  if (!quotes_keys()) return next;
  const auto body = [this](NodeId end) {
    NodeId indent = end;
    for (int i = 0; i < kMaxIndent; ++i) {
      indent = builder_.choice({end, builder_.bytes({{indent, ' ', ' '}, {indent, '\t', '\t'}})});
    }
    return builder_.choice({end, builder_.text(" ", end), builder_.text("\n", indent), builder_.text("\n\n", indent)});
  };
  return builder_.call(builder_.shared_rule("space", body), next);
}

NodeId Speller::separator(NodeId next) const {
  return style_ == Style::kXmlParameters ? next : builder_.text(",", space(next));
}

NodeId Speller::array(const ArrayLayout& layout, NodeId next) const {
  const bool is_bounded = layout.max_items != Pattern::kUnbounded;
  if (is_bounded && layout.min_items > layout.max_items) return Network::kDeadEnd;
  const NodeId bracket = builder_.text("]", next);
  const NodeId close = space(bracket);
  const int num_described = static_cast<int>(layout.items.size());
  const int num_listed = is_bounded ? std::min(num_described, layout.max_items) : num_described;
  const auto later_item = [&](NodeId end) { return separator(builder_.call(layout.items.back(), end)); };
  NodeId rest = builder_.repeat(later_item, std::max(layout.min_items - num_listed, 0),
                                is_bounded ? layout.max_items - num_listed : Pattern::kUnbounded,
                                num_listed == 0 ? bracket : close);
  for (int i = num_listed - 1; i >= 0; --i) {
    const NodeId item = builder_.call(layout.items[i], rest);
    rest = i == 0 ? item : separator(item);
    if (i >= layout.min_items) rest = builder_.choice({rest, i == 0 ? bracket : close});
  }
  return builder_.text("[", space(rest));
}

NodeId Speller::object(const ObjectLayout& layout, NodeId next) const {
  const auto members = [&](NodeId close) {
    const bool is_counted = layout.min_members > 0 || layout.max_members != Pattern::kUnbounded;
    if (!layout.prefers_any_order || is_counted || layout.members.size() > ObjectLayout::kMaxUnorderedMembers) {
      return members_in_order(layout, close);
    }
    return builder_.call(builder_.rule([&](NodeId end) { return members_in_any_order(layout, end); }), close);
  };
  if (style_ == Style::kXmlParameters) return members(next);
  return builder_.text("{", space(members(builder_.text("}", next))));
}

NodeId Speller::members_in_order(const ObjectLayout& layout, NodeId close) const {
  const bool is_bounded = layout.max_members != Pattern::kUnbounded;
  const int top_count = is_bounded ? layout.max_members : std::max(layout.min_members, 1);
  // What may follow after each number of members. The last stands for all higher ones too.
  std::vector<NodeId> rests;
  const auto add_member = [&](RuleId rule, int count) {
    if (is_bounded && count == top_count) return Network::kDeadEnd;
    const NodeId member = builder_.call(rule, rests[std::min(count + 1, top_count)]);
    return count == 0 ? member : separator(member);
  };
  for (int count = 0; count <= top_count; ++count) rests.push_back(builder_.open_choice());
  for (int count = 0; count <= top_count; ++count) {
    std::vector<NodeId> options = {count < layout.min_members ? Network::kDeadEnd : count == 0 ? close : space(close)};
    for (const RuleId other : layout.other_members) options.push_back(add_member(other, count));
    builder_.close_choice(rests[count], options);
  }
  for (auto member = layout.members.rbegin(); member != layout.members.rend(); ++member) {
    for (int count = 0; count <= top_count; ++count) {
      const NodeId written = add_member(member->rule, count);
      rests[count] = member->is_required ? written : builder_.choice({written, rests[count]});
    }
  }
  return rests[0];
}

// A member is marked before its separator, so that no separator is written with nothing left to follow it.
NodeId Speller::members_in_any_order(const ObjectLayout& layout, NodeId close) const {
  const NodeId loop = builder_.open_choice();
  std::vector<NodeId> first_options;
  std::vector<NodeId> later_options;
  const auto add_member = [&](RuleId rule, uint32_t bit) {
    const NodeId member = builder_.call(rule, loop);
    first_options.push_back(builder_.mark(bit, member));
    later_options.push_back(builder_.mark(bit, separator(member)));
  };
  uint32_t required_bits = 0;
  std::vector<RuleId> required_rules;
  for (size_t i = 0; i < layout.members.size(); ++i) {
    add_member(layout.members[i].rule, 1U << i);
    if (!layout.members[i].is_required) continue;
    required_bits |= 1U << i;
    required_rules.push_back(layout.members[i].rule);
  }
  for (const RuleId other : layout.other_members) add_member(other, 0);
  if (required_bits == 0) first_options.push_back(close);
  later_options.push_back(builder_.require(required_bits, required_rules, space(close)));
  builder_.close_choice(loop, later_options);
  return builder_.choice(first_options);
}

}  // namespace outrider::engine::grammar
