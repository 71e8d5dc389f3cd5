// How each notation spells values. It knows no schema.
#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "engine/grammar/automaton.h"
#include "engine/grammar/network_builder.h"

namespace outrider::engine::grammar {

// The notation, and for XML also where the value stands.
enum class Style : uint8_t { kJson, kGemma, kXmlParameters, kXmlValue, kJsonInXml };

struct Member {
  RuleId rule{};  // of the key and the value
  bool is_required = false;
};

struct ObjectLayout {
  static constexpr size_t kMaxUnorderedMembers = 32;  // a bit of the counter for each

  std::vector<Member> members;
  std::vector<RuleId> other_members;  // each may come any number of times
  int min_members = 0;
  int max_members = Pattern::kUnbounded;
  bool prefers_any_order = false;  // granted where there are few members and they need no counting
};

struct ArrayLayout {
  std::vector<RuleId> items;  // not empty; the last one also stands for all after it
  int min_items = 0;
  int max_items = Pattern::kUnbounded;
};

// Its pieces are built as NetworkBuilder's are.
class Speller {
 public:
  Speller(NetworkBuilder& builder, Style style) : builder_(builder), style_(style) {}

  [[nodiscard]] Style style() const { return style_; }
  // Of an object's members and an array's items.
  [[nodiscard]] Style inner_style() const;
  // Those that the notation can hold.
  [[nodiscard]] const Automaton& possible_strings() const;
  [[nodiscard]] Automaton possible_keys() const;

  [[nodiscard]] NodeId string(const Automaton& texts, int max_characters, NodeId next) const;
  [[nodiscard]] NodeId string_among(std::vector<std::string> texts, NodeId next) const;
  [[nodiscard]] NodeId member(const std::string& key, RuleId value, NodeId next) const;
  [[nodiscard]] NodeId member(const Automaton& keys, int max_characters, RuleId value, NodeId next) const;
  [[nodiscard]] NodeId array(const ArrayLayout& layout, NodeId next) const;
  [[nodiscard]] NodeId object(const ObjectLayout& layout, NodeId next) const;

 private:
  [[nodiscard]] bool is_json() const { return style_ == Style::kJson || style_ == Style::kJsonInXml; }
  [[nodiscard]] bool quotes_keys() const { return is_json() || style_ == Style::kXmlValue; }
  [[nodiscard]] NodeId space(NodeId next) const;
  [[nodiscard]] NodeId separator(NodeId next) const;
  [[nodiscard]] NodeId after_key(RuleId value, NodeId next) const;
  [[nodiscard]] NodeId members_in_order(const ObjectLayout& layout, NodeId close) const;
  [[nodiscard]] NodeId members_in_any_order(const ObjectLayout& layout, NodeId close) const;

  NetworkBuilder& builder_;
  Style style_;
};

}  // namespace outrider::engine::grammar
