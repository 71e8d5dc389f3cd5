#include "engine/grammar/json_tree.h"

#include <algorithm>
#include <cmath>
#include <nlohmann/json.hpp>
#include <utility>

#include "engine/concat.h"
#include "engine/grammar/compiler.h"
#include "engine/grammar/numbers.h"

namespace outrider::engine::grammar {
namespace {

class TreeBuilder final : public nlohmann::json_sax<nlohmann::json> {
 public:
  explicit TreeBuilder(std::deque<JsonNode>& nodes) : nodes_(nodes) {}

  bool null() override { return add(kNullType, "null"); }
  bool boolean(bool value) override { return add(kBooleanType, value ? "true" : "false"); }
  bool number_integer(int64_t value) override {
    return add(kIntegerType, std::to_string(value), static_cast<double>(value));
  }
  bool number_unsigned(uint64_t value) override {
    return add(kIntegerType, std::to_string(value), static_cast<double>(value));
  }
  bool number_float(double value, const std::string& /*text*/) override {
    return add(value == std::trunc(value) ? kIntegerType : kFractionType, to_decimal(value), value);
  }
  bool string(std::string& value) override { return add(kStringType, std::move(value)); }
  bool binary(binary_t& /*value*/) override { return false; }
  bool start_object(size_t /*size*/) override { return open(kObjectType); }
  bool start_array(size_t /*size*/) override { return open(kArrayType); }
  bool end_object() override { return close(); }
  bool end_array() override { return close(); }

  bool key(std::string& name) override {
    key_ = std::move(name);
    return true;
  }

  bool parse_error(size_t position, const std::string& /*token*/, const nlohmann::json::exception& /*error*/) override {
    throw GrammarError(concat("the schema is not valid JSON, at byte ", position));
  }

 private:
  static constexpr size_t kMaxDepth = 128;
  static constexpr size_t kMaxValues = 100'000;

  bool add(JsonType type, std::string text, double number = 0) {
    if (nodes_.size() == kMaxValues) throw GrammarError(concat("the schema holds more than ", kMaxValues, " values"));
    JsonNode& node = nodes_.emplace_back(JsonNode{.type = type, .text = std::move(text), .number = number});
    if (open_.empty()) return true;
    JsonNode& parent = *open_.back();
    node.parent = &parent;
    node.key = parent.type == kArrayType ? std::to_string(parent.children.size()) : std::move(key_);
    parent.children.push_back(&node);
    parent.children_by_key[node.key] = &node;
    return true;
  }

  bool open(JsonType type) {
    if (open_.size() == kMaxDepth) throw GrammarError(concat("the schema is nested more than ", kMaxDepth, " deep"));
    add(type, {});
    open_.push_back(&nodes_.back());
    return true;
  }

  // Of a repeated key, the last value stays.
  bool close() {
    JsonNode& node = *open_.back();
    std::erase_if(node.children, [&](const JsonNode* child) { return node.find(child->key) != child; });
    open_.pop_back();
    return true;
  }

  std::deque<JsonNode>& nodes_;
  std::vector<JsonNode*> open_;
  std::string key_;
};

}  // namespace

const JsonNode* JsonNode::find(std::string_view name) const {
  const auto found = children_by_key.find(name);
  return found == children_by_key.end() ? nullptr : found->second;
}

std::string JsonNode::pointer() const {
  if (parent == nullptr) return "#";
  std::string result = parent->pointer() + "/";
  for (const char character : key)
    result += character == '~' ? "~0" : character == '/' ? "~1" : std::string(1, character);
  return result;
}

std::string JsonNode::identity() const {
  const auto counted = [](std::string_view bytes) { return std::to_string(bytes.size()).append(":").append(bytes); };
  std::string result = static_cast<char>(type) + counted(text);
  for (const auto& [name, child] : children_by_key) result += counted(name) + counted(child->identity());
  return result;
}

JsonTree::JsonTree(std::string_view text) {
  TreeBuilder builder(nodes_);
  nlohmann::json_sax<nlohmann::json>* events = &builder;
  nlohmann::json::sax_parse(text, events);
}

}  // namespace outrider::engine::grammar
