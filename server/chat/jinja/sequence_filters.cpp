// Filters of sequences and mappings.
#include <algorithm>
#include <charconv>

#include "server/chat/jinja/builtins.h"
#include "server/chat/jinja/operators.h"

namespace outrider::jinja {
namespace {

using Type = Value::Type;
using Argument = std::optional<Value>;

List all_of(const Value& value) { return value.iterated().items(); }
Value generator(List items) { return {std::move(items), SequenceKind::kGenerator}; }

// Follows a filter's `attribute` argument: an index, or a path such as "function.name".
Value follow(Value item, const Argument& path, const Argument& fallback = {}) {
  if (!is_given(path)) return item;
  const auto step_to = [&](const Value& key) {
    item = get_item(item, key);
    if (item.is(Type::kUndefined) && is_given(fallback)) item = *fallback;
    return item;
  };
  if (!path->is_string()) return step_to(*path);
  const Text dot(".");
  for (Text& step : split(path->text(), &dot, -1)) {
    uint32_t index = 0;
    const char* end = step.view().data() + step.size();
    const bool is_index = !step.empty() && std::from_chars(step.view().data(), end, index).ptr == end;
    step_to(is_index ? Value(index) : Value(std::move(step)));
  }
  return item;
}

Value fold_case(const Value& value, const Argument& case_sensitive) {
  return value.is_string() && !is_true(case_sensitive) ? change_case(value.text(), LetterCase::kLower) : value;
}

// Pairs of a key and its item.
Entries keyed(const List& items, const Argument& attribute, const Argument& case_sensitive,
              const Argument& fallback = {}) {
  Entries entries;
  for (const Value& item : items)
    entries.emplace_back(fold_case(follow(item, attribute, fallback), case_sensitive), item);
  return entries;
}

bool has_lower_key(const Entries::value_type& a, const Entries::value_type& b) { return compare(a.first, b.first) < 0; }

List sorted_items(Entries entries, bool descending) {
  std::stable_sort(entries.begin(), entries.end(), [=](const auto& a, const auto& b) {
    return descending ? has_lower_key(b, a) : has_lower_key(a, b);
  });
  List items;
  for (auto& entry : entries) items.push_back(std::move(entry.second));
  return items;
}

Value sort(const Value& value, const Arguments& arguments) {
  const auto [reverse, case_sensitive, attribute] = arguments.bind({"reverse", "case_sensitive", "attribute"});
  List paths(1, attribute.value_or(Value::none()));
  if (paths[0].is_string()) {
    const Text comma(",");
    const MeteredVector<Text> parts = split(attribute->text(), &comma, -1);
    paths.assign(parts.begin(), parts.end());
  }
  Entries entries;
  for (const Value& item : all_of(value)) {
    List key;
    for (const Value& path : paths) key.push_back(fold_case(follow(item, path), case_sensitive));
    entries.emplace_back(std::move(key), item);
  }
  return sorted_items(std::move(entries), is_true(reverse));
}

Value dictsort(const Value& value, const Arguments& arguments) {
  const auto [case_sensitive, by, reverse] = arguments.bind({"case_sensitive", "by", "reverse"});
  if (by && by->view() != "key" && by->view() != "value") throw RenderError("dictsort sorts by 'key' or 'value'");
  const Value side = by && by->view() == "value" ? 1 : 0;
  return sorted_items(keyed(item_pairs(value), side, case_sensitive), is_true(reverse));
}

Value groupby(const Value& value, const Arguments& arguments) {
  const auto [attribute, fallback, case_sensitive] = arguments.bind({"attribute", "default", "case_sensitive"}, 1);
  const List items = sorted_items(keyed(all_of(value), attribute, case_sensitive, fallback), /*descending=*/false);
  const Entries entries = keyed(items, attribute, case_sensitive, fallback);
  List groups;
  for (size_t begin = 0, end = 0; begin < items.size(); begin = end) {
    List members(1, items[begin]);
    for (end = begin + 1; end < items.size() && entries[end].first == entries[begin].first; ++end)
      members.push_back(items[end]);
    groups.push_back(make_pair(follow(items[begin], attribute, fallback), std::move(members), SequenceKind::kGroup));
  }
  return groups;
}

Value unique(const Value& value, const Arguments& arguments) {
  const auto [case_sensitive, attribute] = arguments.bind({"case_sensitive", "attribute"});
  List keys;
  List items;
  for (const auto& [key, item] : keyed(all_of(value), attribute, case_sensitive)) {
    if (std::find(keys.begin(), keys.end(), key) != keys.end()) continue;
    keys.push_back(key);
    items.push_back(item);
  }
  return generator(std::move(items));
}

template <bool kLargest>
Value extreme(const Value& value, const Arguments& arguments) {
  const auto [case_sensitive, attribute] = arguments.bind({"case_sensitive", "attribute"});
  const Entries entries = keyed(all_of(value), attribute, case_sensitive);
  if (entries.empty()) return {};
  return (kLargest ? std::max_element(entries.begin(), entries.end(), has_lower_key)
                   : std::min_element(entries.begin(), entries.end(), has_lower_key))
      ->second;
}

Value sum(const Value& value, const Arguments& arguments) {
  const auto [attribute, start] = arguments.bind({"attribute", "start"});
  Value total = start.value_or(0);
  for (const Value& item : all_of(value)) total = apply_operator(Operator::kAdd, total, follow(item, attribute));
  return total;
}

Value join_filter(const Value& value, const Arguments& arguments) {
  const auto [separator, attribute] = arguments.bind({"d", "attribute"});
  List items = all_of(value);
  for (Value& item : items) item = follow(item, attribute);
  return join(items, separator ? apply_filter("string", *separator, {}).text() : Text());
}

// The arguments for the filter or test that another filter names.
Arguments arguments_after(const Arguments& arguments, size_t num_used) {
  return {List(arguments.positional.begin() + static_cast<ptrdiff_t>(num_used), arguments.positional.end()),
          arguments.keywords};
}

Value map(const Value& value, const Arguments& arguments) {
  List items = value.is_true() ? all_of(value) : List();
  if (arguments.positional.empty()) {
    const auto [attribute, fallback] = arguments.bind({"attribute", "default"}, 1);
    for (Value& item : items) item = follow(item, attribute, fallback);
  } else {
    const Arguments rest = arguments_after(arguments, 1);
    for (Value& item : items) item = apply_filter(arguments.positional[0].view(), item, rest);
  }
  return generator(std::move(items));
}

template <bool kKeepsPassing, bool kByAttribute>
Value select(const Value& value, const Arguments& arguments) {
  constexpr size_t kTestIndex = kByAttribute ? 1 : 0;
  if (kByAttribute && arguments.positional.empty()) throw RenderError("the argument 'attribute' is missing");
  const bool names_test = arguments.positional.size() > kTestIndex;
  const Arguments rest = names_test ? arguments_after(arguments, kTestIndex + 1) : Arguments();
  List kept;
  for (const Value& item : value.is_true() ? all_of(value) : List()) {
    const Value subject = kByAttribute ? follow(item, arguments.positional[0]) : item;
    const bool passes =
        names_test ? apply_test(arguments.positional[kTestIndex].view(), subject, rest) : subject.is_true();
    if (passes == kKeepsPassing) kept.push_back(item);
  }
  return generator(std::move(kept));
}

Value batch(const Value& value, const Arguments& arguments) {
  const auto [size, fill] = arguments.bind({"linecount", "fill_with"}, 1);
  List batches;
  List current;
  for (const Value& item : all_of(value)) {
    if (std::ssize(current) == size->integer()) batches.emplace_back(std::exchange(current, {}));
    current.push_back(item);
  }
  while (!current.empty() && is_given(fill) && std::ssize(current) < size->integer()) current.push_back(*fill);
  if (!current.empty()) batches.emplace_back(std::move(current));
  return generator(std::move(batches));
}

Value slice(const Value& value, const Arguments& arguments) {
  const auto [count, fill] = arguments.bind({"slices", "fill_with"}, 1);
  const int64_t num_slices = count->integer();
  if (num_slices == 0) throw RenderError("division by zero");
  const List items = all_of(value);
  List slices;
  auto next = items.begin();
  for (int64_t i = 0; i < num_slices; ++i) {
    const bool is_longer = i < std::ssize(items) % num_slices;
    const auto end = next + std::ssize(items) / num_slices + (is_longer ? 1 : 0);
    List part(std::exchange(next, end), end);
    if (!is_longer && is_given(fill)) part.push_back(*fill);
    slices.emplace_back(std::move(part));
  }
  return generator(std::move(slices));
}

template <auto kFunction>
Value without_arguments(const Value& value, const Arguments& arguments) {
  arguments.expect_none();
  return kFunction(value);
}

Value length(const Value& value) { return value.length(); }
Value items(const Value& value) { return generator(value.is(Type::kUndefined) ? List() : item_pairs(value)); }

Value first(const Value& value) {
  const Value start = value.iterated(1);
  return start.items().empty() ? Value() : start.items().front();
}

Value last(const Value& value) {
  if (value.length() == 0) return {};
  return value.is_string() ? get_item(value, -1) : value.iterated().items().back();
}

Value reverse(const Value& value) {
  List items = all_of(value);
  std::reverse(items.begin(), items.end());
  if (value.is_string()) return join(items, Text());
  return {std::move(items), value.is(SequenceKind::kGenerator) ? SequenceKind::kList : SequenceKind::kGenerator};
}

constexpr NamedBuiltin kSequenceFilters[] = {
    {"batch", batch},
    {"count", without_arguments<length>},
    {"dictsort", dictsort},
    {"first", without_arguments<first>},
    {"groupby", groupby},
    {"items", without_arguments<items>},
    {"join", join_filter},
    {"last", without_arguments<last>},
    {"length", without_arguments<length>},
    {"list", without_arguments<all_of>},
    {"map", map},
    {"max", extreme<true>},
    {"min", extreme<false>},
    {"reject", select<false, false>},
    {"rejectattr", select<false, true>},
    {"reverse", without_arguments<reverse>},
    {"select", select<true, false>},
    {"selectattr", select<true, true>},
    {"slice", slice},
    {"sort", sort},
    {"sum", sum},
    {"unique", unique},
};

}  // namespace

Builtin find_sequence_filter(std::string_view name) { return find_builtin(kSequenceFilters, name); }

}  // namespace outrider::jinja
