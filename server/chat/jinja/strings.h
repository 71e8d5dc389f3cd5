// Python's string operations on UTF-8. Positions are in bytes unless a name says characters.
#pragma once

#include <cstdint>
#include <functional>
#include <string>
#include <string_view>

#include "server/chat/jinja/text.h"

namespace outrider::jinja {

inline constexpr size_t kNotFound = std::string_view::npos;

enum class CharacterClass { kSpace, kDigit, kNumeral, kPrintable, kLetter, kLetterOrDigit, kLower, kUpper, kCased };
[[nodiscard]] bool is_in_class(char32_t code, CharacterClass character_class);

// Throws RenderError for a number that is no character.
[[nodiscard]] std::string character_of(int64_t code);
[[nodiscard]] size_t count_characters(std::string_view text);
// Where a character starts, or the text's size if it has fewer.
[[nodiscard]] size_t position_of_character(std::string_view text, size_t index);
void for_each_character(std::string_view text,
                        const std::function<void(char32_t code, size_t begin, size_t end)>& visit);
// `rewrite` may change each character's bytes, which keep their origin.
[[nodiscard]] Text rewrite_characters(const Text& text, const std::function<void(char32_t, std::string&)>& rewrite);

// Both take linear time.
[[nodiscard]] size_t find(std::string_view text, std::string_view part, size_t from = 0);
[[nodiscard]] size_t find_last(std::string_view text, std::string_view part);

enum class Sides { kLeft, kRight, kBoth };
// What is left without these characters, or without whitespace if `characters` is null.
[[nodiscard]] engine::ByteRange stripped_range(std::string_view text, Sides sides, const Text* characters = nullptr);

// A null separator means runs of whitespace, and a negative count means no limit.
[[nodiscard]] MeteredVector<Text> split(const Text& text, const Text* separator, int64_t max_splits);
[[nodiscard]] MeteredVector<Text> split_from_right(const Text& text, const Text* separator, int64_t max_splits);
[[nodiscard]] MeteredVector<Text> split_lines(const Text& text, bool keep_ends);
[[nodiscard]] Text replace(const Text& text, const Text& old_part, const Text& new_part, int64_t max_count);
[[nodiscard]] Text repeat(const Text& text, int64_t count);

// str.title starts a word after any character without case; the title filter only after a space, dash or bracket.
enum class LetterCase { kLower, kUpper, kCapitalized, kTitleMethod, kTitleFilter, kSwapped };
[[nodiscard]] Text change_case(const Text& text, LetterCase letter_case);

// str.center and the format specifier ^ round to different sides.
enum class Alignment { kLeft, kRight, kCenterMethod, kCenterFormat };
[[nodiscard]] Text pad(const Text& text, int64_t num_characters, Alignment alignment, const Text& fill);
[[nodiscard]] Text escape_html(const Text& text);

}  // namespace outrider::jinja
