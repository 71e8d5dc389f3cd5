#include "engine/text/character_map.h"

#include <utf8proc.h>

#include <cstring>

#include "engine/formats/tokenizer_keys.h"
#include "engine/text/utf8.h"

namespace outrider::engine {
namespace {

constexpr size_t kMaxWholeGraphemeBytes = 5;  // a longer one is replaced character by character

constexpr uint32_t kValueBit = 1U << 31U;
constexpr uint32_t kHasLeafBit = 1U << 8U;

uint32_t unit_label(uint32_t unit) { return unit & (kValueBit | 0xFFU); }
uint32_t unit_offset(uint32_t unit) { return unit >> 10U << ((unit & 0x200U) >> 6U); }

std::string_view first_grapheme(std::string_view text) {
  Utf8Character last = first_character(text);
  size_t num_bytes = last.num_bytes;
  for (utf8proc_int32_t state = 0; num_bytes < text.size(); num_bytes += last.num_bytes) {
    const Utf8Character next = first_character(text.substr(num_bytes));
    if (utf8proc_grapheme_break_stateful(static_cast<utf8proc_int32_t>(last.code),
                                         static_cast<utf8proc_int32_t>(next.code), &state)) {
      break;
    }
    last = next;
  }
  return text.substr(0, num_bytes);
}

}  // namespace

// The table is the trie's size in bytes, the trie, and the replacements.
CharacterMap::CharacterMap(const Metadata& metadata) {
  const std::vector<int64_t>* stored = metadata.integers(tokenizer_keys::kCharacterMap);
  if (stored == nullptr || stored->empty()) return;
  const std::string table(stored->begin(), stored->end());
  uint32_t trie_bytes = 0;
  if (table.size() > sizeof trie_bytes) std::memcpy(&trie_bytes, table.data(), sizeof trie_bytes);
  if (trie_bytes == 0 || trie_bytes % sizeof(uint32_t) != 0 || trie_bytes > table.size() - sizeof trie_bytes) {
    throw ModelError(std::string(tokenizer_keys::kCharacterMap) + " is cut off or corrupt");
  }
  units_.resize(trie_bytes / sizeof(uint32_t));
  std::memcpy(units_.data(), table.data() + sizeof trie_bytes, trie_bytes);
  replacements_ = table.substr(sizeof trie_bytes + trie_bytes);
}

std::string CharacterMap::apply(std::string_view text) const {
  if (units_.empty()) return std::string(text);
  std::string result;
  while (!text.empty()) {
    std::string_view grapheme = first_grapheme(text);
    text.remove_prefix(grapheme.size());
    if (const auto whole = grapheme.size() <= kMaxWholeGraphemeBytes ? find_replacement(grapheme) : std::nullopt) {
      result += *whole;
      continue;
    }
    while (!grapheme.empty()) {
      const std::string_view character = grapheme.substr(0, first_character(grapheme).num_bytes);
      result += find_replacement(character).value_or(character);
      grapheme.remove_prefix(character.size());
    }
  }
  return result;
}

// An index that leaves the table, as in a damaged one, finds nothing.
std::optional<std::string_view> CharacterMap::find_replacement(std::string_view bytes) const {
  size_t node = unit_offset(units_[0]);
  for (const char character : bytes) {
    const auto byte = static_cast<unsigned char>(character);
    node ^= byte;
    if (byte == 0 || node >= units_.size() || unit_label(units_[node]) != byte) break;
    const bool has_leaf = (units_[node] & kHasLeafBit) != 0;
    node ^= unit_offset(units_[node]);
    if (!has_leaf || node >= units_.size()) continue;
    const size_t start = units_[node] & ~kValueBit;
    if (start < replacements_.size()) return replacements_.c_str() + start;
  }
  return std::nullopt;
}

}  // namespace outrider::engine
