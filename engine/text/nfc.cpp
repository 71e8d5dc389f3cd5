#include "engine/text/nfc.h"

#include <utf8proc.h>

#include <algorithm>
#include <array>
#include <vector>

#include "engine/text/utf8.h"

namespace outrider::engine {
namespace {

constexpr auto kOptions = static_cast<utf8proc_option_t>(UTF8PROC_STABLE | UTF8PROC_COMPOSE);
constexpr unsigned char kFirstCombiningLeadByte = 0xCC;  // of U+0300; text wholly below that is in NFC
// utf8proc 2.8 takes this vowel for an empty final consonant, and drops it after a syllable.
constexpr char32_t kHangulVowelOYae = 0x11A7;

int combining_class(utf8proc_int32_t code) { return utf8proc_get_property(code)->combining_class; }

// utf8proc_NFC orders marks by swapping neighbours, which takes quadratic time on a long run of them.
void order_marks(std::vector<utf8proc_int32_t>& codes) {
  const auto is_starter = [](utf8proc_int32_t code) { return combining_class(code) == 0; };
  for (auto end = codes.begin(); end != codes.end();) {
    const auto begin = std::find_if_not(end, codes.end(), is_starter);
    end = std::find_if(begin, codes.end(), is_starter);
    if (end - begin > 1) std::ranges::stable_sort(begin, end, {}, combining_class);
  }
}

// Empties `codes` into `text`.
void compose(std::vector<utf8proc_int32_t>& codes, std::string& text) {
  order_marks(codes);
  codes.resize(static_cast<size_t>(utf8proc_normalize_utf32(codes.data(), std::ssize(codes), kOptions)));
  for (const utf8proc_int32_t code : codes) append_utf8(text, static_cast<char32_t>(code));
  codes.clear();
}

}  // namespace

std::string to_nfc(std::string_view text) {
  if (std::ranges::all_of(text, [](unsigned char byte) { return byte < kFirstCombiningLeadByte; })) {
    return std::string(text);
  }
  std::string result;
  std::vector<utf8proc_int32_t> codes;
  while (!text.empty()) {
    const Utf8Character character = first_character(text);
    text.remove_prefix(character.num_bytes);
    if (character.code == kHangulVowelOYae) compose(codes, result);
    std::array<utf8proc_int32_t, 4> parts{};  // no canonical decomposition is longer
    const auto num_parts = utf8proc_decompose_char(static_cast<utf8proc_int32_t>(character.code), parts.data(),
                                                   parts.size(), kOptions, nullptr);
    codes.insert(codes.end(), parts.begin(), parts.begin() + num_parts);
  }
  compose(codes, result);
  return result;
}

}  // namespace outrider::engine
