// Attributes, and the methods of lists and dictionaries.
#include <algorithm>

#include "server/chat/jinja/builtins.h"
#include "server/chat/jinja/operators.h"

namespace outrider::jinja {
namespace {

using Type = Value::Type;

Value count_in_list(const Value& self, const Arguments& arguments) {
  return std::count(self.items().begin(), self.items().end(), arguments.only("value"));
}

Value index_in_list(const Value& self, const Arguments& arguments) {
  const auto [value, start, stop] = arguments.bind({"value", "start", "stop"}, 1);
  const auto num_before = [&](const Value& bound) {
    return std::ssize(get_slice(self, Value::none(), bound, Value::none()).items());
  };
  const auto end = self.items().begin() + num_before(stop.value_or(Value::none()));
  const auto item = std::find(std::min(self.items().begin() + num_before(start.value_or(0)), end), end, *value);
  if (item == end) throw RenderError("the value is not in the list");
  return item - self.items().begin();
}

Value copy(const Value& self, const Arguments& arguments) {
  arguments.expect_none();
  return self;
}

Value get(const Value& self, const Arguments& arguments) {
  const auto [key, fallback] = arguments.bind({"key", "default"}, 1);
  const Value* value = find_entry(self.entries(), *key);
  return value != nullptr ? *value : fallback.value_or(Value::none());
}

Value fromkeys(const Value& /*self*/, const Arguments& arguments) {
  const auto [keys, value] = arguments.bind({"iterable", "value"}, 1);
  const Value all = keys->iterated();
  Entries entries;
  for (const Value& key : all.items()) set_entry(entries, key, value.value_or(Value::none()));
  return entries;
}

template <size_t kSide>
Value keys_or_values(const Value& self, const Arguments& arguments) {
  arguments.expect_none();
  List side;
  for (const auto& entry : self.entries()) side.push_back(std::get<kSide>(entry));
  return {std::move(side), SequenceKind::kView};
}

Value items_method(const Value& self, const Arguments& arguments) {
  arguments.expect_none();
  return {item_pairs(self), SequenceKind::kView};
}

// As in transformers' sandbox, methods that would change a list or a dictionary, such as append, are undefined.
// They still hide an item of their name.
constexpr std::string_view kRefusedMethods[] = {"clear", "pop", "popitem", "setdefault", "update"};
constexpr NamedBuiltin kListMethods[] = {{"copy", copy}, {"count", count_in_list}, {"index", index_in_list}};
constexpr NamedBuiltin kDictionaryMethods[] = {
    {"copy", copy},          {"fromkeys", fromkeys},      {"get", get},
    {"items", items_method}, {"keys", keys_or_values<0>}, {"values", keys_or_values<1>}};

}  // namespace

Builtin find_builtin(std::span<const NamedBuiltin> table, std::string_view name) {
  const auto entry =
      std::find_if(table.begin(), table.end(), [&](const NamedBuiltin& other) { return other.name == name; });
  return entry == table.end() ? nullptr : entry->function;
}

std::optional<Value> find_attribute(const Value& value, const Value& name) {
  if (value.is(Type::kObject)) return value.object().attribute(value, name);
  if (value.is(SequenceKind::kGroup) && (name.view() == "grouper" || name.view() == "list")) {
    return value.items()[name.view() == "list" ? 1 : 0];
  }
  Builtin method = nullptr;
  if (value.is_string()) method = find_string_method(name.view());
  if (value.is_indexable_sequence()) method = find_builtin(kListMethods, name.view());
  if (value.is(Type::kDictionary)) {
    if (std::ranges::count(kRefusedMethods, name.view()) > 0) return Value::missing(name);
    method = find_builtin(kDictionaryMethods, name.view());
  }
  return method == nullptr ? std::nullopt : std::optional(make_function(method, value));
}

List item_pairs(const Value& dictionary) {
  List pairs;
  for (const auto& [key, value] : dictionary.entries()) pairs.push_back(make_pair(key, value));
  return pairs;
}

}  // namespace outrider::jinja
