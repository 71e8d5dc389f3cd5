#include "server/chat/jinja/line_filling.h"

#include <algorithm>

#include "server/chat/jinja/printing.h"
#include "server/chat/jinja/strings.h"

namespace outrider::jinja {
namespace {

int64_t width_of(const Text& text) { return static_cast<int64_t>(count_characters(text.view())); }

// Positions here count characters.
class Wrapper {
 public:
  Wrapper(const Text& text, const WrapStyle& style) : text_(text), style_(style) {
    for_each_character(text.view(), [&](char32_t code, size_t begin, size_t) {
      codes_.push_back(code);
      offsets_.push_back(begin);
    });
    offsets_.push_back(text.size());
  }

  [[nodiscard]] List lines() const {
    List lines;
    for (int64_t begin = 0; begin < size();) {
      while (!lines.empty() && is_blank(begin)) ++begin;
      const int64_t next = line_end(begin);
      int64_t end = next;
      while (end > begin && is_blank(end - 1) && !was_cut_at_nothing(begin, next)) --end;
      if (end > begin) lines.emplace_back(text_.part(offsets_[begin], offsets_[end]));
      begin = next;
    }
    return lines;
  }

 private:
  [[nodiscard]] int64_t size() const { return std::ssize(codes_); }
  [[nodiscard]] char32_t at(int64_t i) const { return i >= 0 && i < size() ? codes_[i] : 0; }
  [[nodiscard]] bool is_blank(int64_t i) const { return at(i) == ' ' || (at(i) >= '\t' && at(i) <= '\r'); }
  [[nodiscard]] bool is_letter(int64_t i) const { return at(i) == '_' || is_in_class(at(i), CharacterClass::kLetter); }

  [[nodiscard]] bool may_break_before(int64_t i) const {
    if (i == size() || is_blank(i - 1) != is_blank(i)) return true;
    if (!style_.breaks_at_hyphens || at(i - 1) != '-' || !is_letter(i - 2) || !is_letter(i)) return false;
    return (is_letter(i - 3) || (at(i - 3) == '-' && is_letter(i - 4))) &&
           (is_letter(i + 1) || (at(i + 1) == '-' && is_letter(i + 2)));
  }

  // Looks no further than it must to know that the chunk is longer than a line.
  [[nodiscard]] int64_t chunk_end(int64_t begin) const {
    int64_t end = begin + 1;
    while (!may_break_before(end) && (!style_.breaks_long_words || end - begin <= style_.width)) ++end;
    Budget::spend(static_cast<uint64_t>(end - begin));
    return end;
  }

  // textwrap keeps the space at the end of a full line if a word that must be broken comes next.
  [[nodiscard]] bool was_cut_at_nothing(int64_t begin, int64_t end) const {
    return style_.breaks_long_words && end - begin == style_.width && end < size() && may_break_before(end) &&
           chunk_end(end) - end > style_.width;
  }

  [[nodiscard]] int64_t line_end(int64_t begin) const {
    int64_t end = begin;
    while (end < size() && chunk_end(end) - begin <= style_.width) end = chunk_end(end);
    if (end == size() || chunk_end(end) - end <= style_.width) return end;
    if (!style_.breaks_long_words) return end == begin ? chunk_end(end) : end;
    for (int64_t cut = begin + style_.width; style_.breaks_at_hyphens && cut > end + 1; --cut) {
      if (at(cut - 1) == '-') return cut;
    }
    return begin + style_.width;
  }

  const Text& text_;
  const WrapStyle& style_;
  MeteredVector<char32_t> codes_;
  MeteredVector<size_t> offsets_;
};

Text repr_text(const Value& value) {
  Text text;
  append_repr(text, value);
  return text;
}

Value with_sorted_keys(const Value& value) {
  const Budget::Level level;
  if (value.is(SequenceKind::kList) || value.is_tuple()) {
    List items;
    for (const Value& item : value.items()) items.push_back(with_sorted_keys(item));
    return {std::move(items), value.is_tuple() ? SequenceKind::kTuple : SequenceKind::kList};
  }
  if (!value.is(Value::Type::kDictionary)) return value;
  Entries entries;
  for (const auto& [key, item] : value.entries()) entries.emplace_back(key, with_sorted_keys(item));
  std::stable_sort(entries.begin(), entries.end(),
                   [](const auto& a, const auto& b) { return compare(a.first, b.first) < 0; });
  return entries;
}

// `column` is where a value begins, and `num_after` how many characters must fit after it on its last line.
class PrettyPrinter {
 public:
  Text out;

  void write(const Value& value, int64_t column, int64_t num_after) {
    const Text flat = repr_text(value);
    const bool fits = column + width_of(flat) + num_after <= kWidth;
    if (!fits && value.is(Value::Type::kDictionary)) {
      write_dictionary(value.entries(), column + 1, num_after + 1);
    } else if (!fits && (value.is(SequenceKind::kList) || value.is_tuple())) {
      write_sequence(value, column + 1, num_after);
    } else if (!fits && value.is_string() && value.is_true()) {
      write_string(value.text(), column, num_after);
    } else {
      out.append(flat);
    }
  }

 private:
  static constexpr int64_t kWidth = 80;

  void break_line(std::string_view ending, int64_t column) { out.append(ending).append(repeat(Text(" "), column)); }

  void write_dictionary(const Entries& entries, int64_t column, int64_t num_after) {
    out.append("{");
    for (const auto& entry : entries) {
      if (&entry != &entries.front()) break_line(",\n", column);
      const Text key = repr_text(entry.first).append(": ");
      out.append(key);
      write(entry.second, column + width_of(key), &entry == &entries.back() ? num_after : 1);
    }
    out.append("}");
  }

  void write_sequence(const Value& value, int64_t column, int64_t num_after) {
    const List& items = value.items();
    const std::string_view closer = !value.is_tuple() ? "]" : items.size() == 1 ? ",)" : ")";
    out.append(value.is_tuple() ? "(" : "[");
    for (const Value& item : items) {
      if (&item != &items.front()) break_line(",\n", column);
      write(item, column, &item == &items.back() ? num_after + std::ssize(closer) : 1);
    }
    out.append(closer);
  }

  // Each with the white space after it.
  static MeteredVector<Text> words_of(const Text& line) {
    MeteredVector<Text> words;
    bool was_space = false;
    for_each_character(line.view(), [&](char32_t code, size_t begin, size_t end) {
      const bool is_space = is_in_class(code, CharacterClass::kSpace);
      if (std::exchange(was_space, is_space) > is_space || words.empty()) words.emplace_back();
      words.back().append(line, begin, end);
    });
    return words;
  }

  // As literals side by side, which need brackets unless a container gives them.
  void write_string(const Text& text, int64_t column, int64_t num_after) {
    const int num_brackets = column == 0 ? 1 : 0;
    const MeteredVector<Text> lines = split_lines(text, /*keep_ends=*/true);
    MeteredVector<Text> parts;
    for (const Text& line : lines) {
      parts.emplace_back();
      const MeteredVector<Text> words = words_of(line);
      for (const Text& word : words) {
        const bool is_last = &line == &lines.back() && &word == &words.back();
        const int64_t room = kWidth - column - num_brackets - (is_last ? num_after + num_brackets : 0);
        if (!parts.back().empty() && width_of(repr_text(Text(parts.back()).append(word))) > room) parts.emplace_back();
        parts.back().append(word);
      }
    }
    const bool has_brackets = num_brackets > 0 && parts.size() > 1;
    out.append(has_brackets ? "(" : "");
    for (const Text& part : parts) {
      if (&part != &parts.front()) break_line("\n", column + num_brackets);
      append_repr(out, part);
    }
    out.append(has_brackets ? ")" : "");
  }
};

}  // namespace

List wrap(const Text& paragraph, const WrapStyle& style) {
  if (style.width <= 0) throw RenderError("the width must be positive");
  return Wrapper(paragraph, style).lines();
}

Text pretty_print(const Value& value) {
  PrettyPrinter printer;
  printer.write(with_sorted_keys(value), /*column=*/0, /*num_after=*/0);
  return std::move(printer.out);
}

}  // namespace outrider::jinja
