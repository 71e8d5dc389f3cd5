// The methods of strings.
#include <algorithm>

#include "engine/text/utf8.h"
#include "server/chat/jinja/builtins.h"
#include "server/chat/jinja/formatting.h"
#include "server/chat/jinja/operators.h"
#include "server/chat/jinja/printing.h"

namespace outrider::jinja {
namespace {

using Type = Value::Type;

Value list_of(MeteredVector<Text> parts) {
  List items;
  for (Text& part : parts) items.emplace_back(std::move(part));
  return items;
}

template <Sides kSides>
Value strip_method(const Value& self, const Arguments& arguments) {
  return strip(self, arguments, kSides);
}

template <LetterCase kCase>
Value case_method(const Value& self, const Arguments& arguments) {
  arguments.expect_none();
  return {change_case(self.text(), kCase), self.is_markup()};
}

template <auto kSplit>
Value split_method(const Value& self, const Arguments& arguments) {
  const auto [separator, max_splits] = arguments.bind({"sep", "maxsplit"});
  return list_of(
      kSplit(self.text(), is_given(separator) ? &separator->text() : nullptr, max_splits.value_or(-1).integer()));
}

template <Alignment kAlignment>
Value pad_method(const Value& self, const Arguments& arguments) {
  const auto [width, fill] = arguments.bind({"width", "fillchar"}, 1);
  return pad(self.text(), width->integer(), kAlignment, fill ? fill->text() : Text(" "));
}

template <CharacterClass kClass>
Value all_in_class(const Value& self, const Arguments& arguments) {
  arguments.expect_none();
  // islower and isupper look only at characters that have case.
  constexpr bool kOnlyCased = kClass == CharacterClass::kLower || kClass == CharacterClass::kUpper;
  bool any = false;
  bool all = true;
  for_each_character(self.view(), [&](char32_t code, size_t, size_t) {
    if (kOnlyCased && !is_in_class(code, CharacterClass::kCased)) return;
    any = true;
    all = all && is_in_class(code, kClass);
  });
  return all && (any || kClass == CharacterClass::kPrintable);
}

Value is_ascii(const Value& self, const Arguments& arguments) {
  arguments.expect_none();
  return self.length() == self.text().size();
}

Value is_identifier(const Value& self, const Arguments& arguments) {
  arguments.expect_none();
  bool all = self.is_true();
  for_each_character(self.view(), [&](char32_t code, size_t begin, size_t) {
    all = all && (code == '_' || is_in_class(code, CharacterClass::kLetter) ||
                  (begin > 0 && is_in_class(code, CharacterClass::kDigit)));
  });
  return all;
}

Value is_title(const Value& self, const Arguments& arguments) {
  return case_method<LetterCase::kTitleMethod>(self, arguments) == self &&
         case_method<LetterCase::kLower>(self, arguments) != self;
}

Value casefold(const Value& self, const Arguments& arguments) {
  return change_case(case_method<LetterCase::kUpper>(self, arguments).text(), LetterCase::kLower);
}

Value expandtabs(const Value& self, const Arguments& arguments) {
  const int64_t tab_width = arguments.bind({"tabsize"})[0].value_or(8).integer();
  int64_t column = 0;
  return rewrite_characters(self.text(), [&](char32_t code, std::string& bytes) {
    if (code == '\t') bytes = repeat(Text(" "), tab_width > 0 ? tab_width - column % tab_width : 0).view();
    column = code == '\n' || code == '\r' ? 0 : column + (code == '\t' ? std::ssize(bytes) : 1);
  });
}

Value code_of(const Value& character) {
  return character.is_string() && character.length() == 1 ? Value(engine::first_character(character.view()).code)
                                                          : Value(character.integer());
}

Value maketrans(const Value& /*self*/, const Arguments& arguments) {
  const auto [from, to, removed] = arguments.bind({"x", "y", "z"}, 1);
  Entries table;
  if (!to) {
    for (const auto& [key, value] : from->entries()) set_entry(table, code_of(key), value);
    return table;
  }
  const List keys = from->iterated().items();
  const List values = to->iterated().items();
  if (keys.size() != values.size()) throw RenderError("the strings differ in length");
  for (size_t i = 0; i < keys.size(); ++i) set_entry(table, code_of(keys[i]), code_of(values[i]));
  const List dropped = removed.value_or(Text()).iterated().items();
  for (const Value& key : dropped) set_entry(table, code_of(key), Value::none());
  return table;
}

Value translate(const Value& self, const Arguments& arguments) {
  const Value table = arguments.only("table");
  Text result;
  for_each_character(self.view(), [&](char32_t code, size_t begin, size_t end) {
    const Value* other = find_entry(table.entries(), code);
    if (other == nullptr) {
      result.append(self.text(), begin, end);
    } else if (other->is_string()) {
      result.append(other->text());
    } else if (!other->is(Type::kNone)) {
      result.append(character_of(other->integer()));
    }
  });
  return result;
}

// The arguments (part, start, end) of the methods that search.
struct Search {
  Search(const Value& self, const Arguments& arguments) : within(self) {
    const auto [sought, start, end] = arguments.bind({"sub", "start", "end"}, 1);
    part = *sought;
    if (start || end)
      within = get_slice(self, start.value_or(Value::none()), end.value_or(Value::none()), Value::none());
    if (is_given(start)) num_skipped_characters = get_slice(self, Value::none(), *start, Value::none()).length();
  }

  Value part;
  Value within;
  size_t num_skipped_characters = 0;
};

template <bool kAtEnd>
Value has_affix(const Value& self, const Arguments& arguments) {
  const Search search(self, arguments);
  const List affixes = search.part.is_tuple() ? search.part.items() : List(1, search.part);
  return std::any_of(affixes.begin(), affixes.end(), [&](const Value& affix) {
    Budget::spend_on_bytes(affix.text().size());
    return kAtEnd ? search.within.view().ends_with(affix.view()) : search.within.view().starts_with(affix.view());
  });
}

template <bool kAtEnd>
Value remove_affix(const Value& self, const Arguments& arguments) {
  const size_t num_bytes = arguments.only("affix").text().size();
  if (!has_affix<kAtEnd>(self, arguments).is_true()) return self;
  return kAtEnd ? self.text().part(0, self.text().size() - num_bytes) : self.text().part(num_bytes, self.text().size());
}

template <bool kFromRight, bool kMustExist>
Value find_method(const Value& self, const Arguments& arguments) {
  const Search search(self, arguments);
  const std::string_view text = search.within.view();
  const size_t position = kFromRight ? find_last(text, search.part.view()) : find(text, search.part.view());
  if (position != kNotFound) return search.num_skipped_characters + count_characters(text.substr(0, position));
  if (kMustExist) throw RenderError("the substring was not found");
  return -1;
}

Value count_in_string(const Value& self, const Arguments& arguments) {
  const Search search(self, arguments);
  if (search.part.text().empty()) return search.within.length() + 1;
  return split(search.within.text(), &search.part.text(), -1).size() - 1;
}

template <bool kFromRight>
Value partition(const Value& self, const Arguments& arguments) {
  const Value separator = arguments.only("sep");
  MeteredVector<Text> parts = (kFromRight ? split_from_right : split)(self.text(), &separator.text(), 1);
  if (parts.size() == 2) return {List{std::move(parts[0]), separator, std::move(parts[1])}, SequenceKind::kTuple};
  return {kFromRight ? List{Text(), Text(), self} : List{self, Text(), Text()}, SequenceKind::kTuple};
}

Value join_method(const Value& self, const Arguments& arguments) {
  const Value all = arguments.only("iterable").iterated();
  for (const Value& item : all.items()) {
    if (!item.is_string()) item.throw_expected("a string to join");
  }
  return join(all.items(), self.text());
}

Value replace_method(const Value& self, const Arguments& arguments) {
  const auto [old_part, new_part, count] = arguments.bind({"old", "new", "count"}, 2);
  return replace(self, *old_part, *new_part, count);
}

Value splitlines(const Value& self, const Arguments& arguments) {
  return list_of(split_lines(self.text(), is_true(arguments.bind({"keepends"})[0])));
}

Value zfill(const Value& self, const Arguments& arguments) {
  const Text& text = self.text();
  const int num_signs = self.view().starts_with('-') || self.view().starts_with('+') ? 1 : 0;
  const int64_t width = std::max<int64_t>(arguments.only("width").integer(), 0);
  return text.part(0, num_signs)
      .append(pad(text.part(num_signs, text.size()), width - num_signs, Alignment::kRight, Text("0")));
}

Value format(const Value& self, const Arguments& arguments) { return format_with_braces(self.text(), arguments); }

Value format_map(const Value& self, const Arguments& arguments) {
  return format(self, {.keywords = arguments.only("mapping").entries()});
}

constexpr NamedBuiltin kStringMethods[] = {
    {"capitalize", case_method<LetterCase::kCapitalized>},
    {"casefold", casefold},
    {"center", pad_method<Alignment::kCenterMethod>},
    {"count", count_in_string},
    {"endswith", has_affix<true>},
    {"expandtabs", expandtabs},
    {"find", find_method<false, false>},
    {"format", format},
    {"format_map", format_map},
    {"index", find_method<false, true>},
    {"isalnum", all_in_class<CharacterClass::kLetterOrDigit>},
    {"isalpha", all_in_class<CharacterClass::kLetter>},
    {"isascii", is_ascii},
    {"isdecimal", all_in_class<CharacterClass::kDigit>},
    {"isdigit", all_in_class<CharacterClass::kDigit>},
    {"isidentifier", is_identifier},
    {"islower", all_in_class<CharacterClass::kLower>},
    {"isnumeric", all_in_class<CharacterClass::kNumeral>},
    {"isprintable", all_in_class<CharacterClass::kPrintable>},
    {"isspace", all_in_class<CharacterClass::kSpace>},
    {"istitle", is_title},
    {"isupper", all_in_class<CharacterClass::kUpper>},
    {"join", join_method},
    {"ljust", pad_method<Alignment::kLeft>},
    {"lower", case_method<LetterCase::kLower>},
    {"lstrip", strip_method<Sides::kLeft>},
    {"maketrans", maketrans},
    {"partition", partition<false>},
    {"removeprefix", remove_affix<false>},
    {"removesuffix", remove_affix<true>},
    {"replace", replace_method},
    {"rfind", find_method<true, false>},
    {"rindex", find_method<true, true>},
    {"rjust", pad_method<Alignment::kRight>},
    {"rpartition", partition<true>},
    {"rsplit", split_method<split_from_right>},
    {"rstrip", strip_method<Sides::kRight>},
    {"split", split_method<split>},
    {"splitlines", splitlines},
    {"startswith", has_affix<false>},
    {"strip", strip_method<Sides::kBoth>},
    {"swapcase", case_method<LetterCase::kSwapped>},
    {"title", case_method<LetterCase::kTitleMethod>},
    {"translate", translate},
    {"upper", case_method<LetterCase::kUpper>},
    {"zfill", zfill},
};
}  // namespace

Builtin find_string_method(std::string_view name) { return find_builtin(kStringMethods, name); }

Value join(const List& items, const Text& separator) {
  Budget::spend(items.size());
  Text text;
  for (const Value& item : items) {
    if (&item != items.data()) text.append(separator);
    append_str(text, item);
  }
  return text;
}

Value strip(const Value& string, const Arguments& arguments, Sides sides) {
  const auto [characters] = arguments.bind({"chars"});
  const auto [begin, end] = stripped_range(string.view(), sides, is_given(characters) ? &characters->text() : nullptr);
  return end - begin == string.text().size() ? string : Value(string.text().part(begin, end), string.is_markup());
}

Value replace(const Value& string, const Value& old_part, const Value& new_part, const std::optional<Value>& count) {
  return replace(string.text(), old_part.text(), new_part.text(), is_given(count) ? count->integer() : -1);
}

}  // namespace outrider::jinja
