#include "engine/grammar/text_rules.h"

#include <algorithm>
#include <map>
#include <tuple>
#include <utility>

namespace outrider::engine::grammar {
namespace {

constexpr std::string_view kEscapedCharacters = "\"\\\b\f\n\r\t/";
constexpr std::string_view kEscapeLetters = "\"\\bfnrt/";
constexpr char32_t kLastAscii = 0x7F;

// Spells ranges of numbers digit by digit: the six bits of UTF-8's later bytes, or hexadecimal.
class DigitWriter {
 public:
  DigitWriter(NetworkBuilder& builder, unsigned digit_bits, NodeId next)
      : builder_(builder), digit_bits_(digit_bits), next_(next) {}

  // For each run of first digits, calls `add` with it and with the node for the `num_later` digits after it.
  void split(CharRange range, unsigned num_later, const std::function<void(CharRange, NodeId)>& add) {
    const unsigned shift = digit_bits_ * num_later;
    const char32_t later_bits = (char32_t{1} << shift) - 1;
    while (range.first <= range.last) {
      char32_t last = std::min(range.last, static_cast<char32_t>(range.first | later_bits));
      if (last - range.first == later_bits) last = ((range.last + 1) & ~later_bits) - 1;  // all whole blocks at once
      add({range.first >> shift, last >> shift}, digits({range.first & later_bits, last & later_bits}, num_later));
      range.first = last + 1;
    }
  }

  NodeId digits(CharRange range, unsigned num_digits) {
    if (num_digits == 0) return next_;
    const auto key = std::tuple(range.first, range.last, num_digits);
    if (const auto found = nodes_.find(key); found != nodes_.end()) return found->second;
    std::vector<Edge> edges;
    split(range, num_digits - 1, [&](CharRange values, NodeId target) { add_edges(values, target, edges); });
    return nodes_[key] = builder_.bytes(edges);
  }

  void add_edges(CharRange values, NodeId target, std::vector<Edge>& edges) const {
    const auto add = [&](CharRange digits, char32_t first_byte) {
      const char32_t first = std::max(values.first, digits.first);
      const char32_t last = std::min(values.last, digits.last);
      if (first > last) return;
      edges.push_back({target, static_cast<uint8_t>(first_byte + first - digits.first),
                       static_cast<uint8_t>(first_byte + last - digits.first)});
    };
    if (digit_bits_ == 6) return add({0, 63}, 0x80);
    add({0, 9}, '0');
    add({10, 15}, 'A');
    add({10, 15}, 'a');
  }

 private:
  NetworkBuilder& builder_;
  unsigned digit_bits_;
  NodeId next_;
  std::map<std::tuple<char32_t, char32_t, unsigned>, NodeId> nodes_;
};

NodeId utf8_character(NetworkBuilder& builder, const CharSet& characters, NodeId next) {
  constexpr CharRange kRangesByLength[] = {{0, kLastAscii}, {0x80, 0x7FF}, {0x800, 0xFFFF}, {0x10000, kLastChar}};
  constexpr char32_t kLeadBits[] = {0, 0xC0, 0xE0, 0xF0};
  DigitWriter writer(builder, 6, next);
  std::vector<Edge> edges;
  for (const CharRange range : characters.ranges()) {
    for (unsigned num_later = 0; num_later < 4; ++num_later) {
      const CharRange limits = kRangesByLength[num_later];
      writer.split({std::max(range.first, limits.first), std::min(range.last, limits.last)}, num_later,
                   [&](CharRange leads, NodeId target) {
                     edges.push_back({target, static_cast<uint8_t>(kLeadBits[num_later] | leads.first),
                                      static_cast<uint8_t>(kLeadBits[num_later] | leads.last)});
                   });
    }
  }
  return builder.bytes(edges);
}

// What follows \u. A narrow set has it only where JSON needs it, or a cornered model would spell plain letters so.
NodeId unicode_escape(NetworkBuilder& builder, const CharSet& characters, NodeId next) {
  const CharSet missing = ~characters;
  const bool is_wide = missing.empty() || missing.ranges().back().last < 0x10000;
  const CharSet escaped = characters & CharSet{{0, is_wide ? char32_t{0xFFFF} : char32_t{0x1F}}};
  DigitWriter writer(builder, 4, next);
  std::vector<Edge> edges;
  for (const CharRange range : escaped.ranges()) {
    writer.split(range, 3, [&](CharRange values, NodeId target) { writer.add_edges(values, target, edges); });
  }
  if (!is_wide) return builder.bytes(edges);
  const NodeId low_surrogate = builder.text("\\u", writer.digits({0xDC00, 0xDFFF}, 4));
  return builder.choice({builder.bytes(edges), DigitWriter(builder, 4, low_surrogate).digits({0xD800, 0xDBFF}, 4)});
}

NodeId json_character(NetworkBuilder& builder, const CharSet& characters, NodeId next) {
  std::vector<Edge> escapes = {{unicode_escape(builder, characters, next), 'u', 'u'}};
  for (size_t i = 0; i < kEscapeLetters.size(); ++i) {
    const auto letter = static_cast<uint8_t>(kEscapeLetters[i]);
    if (characters.contains(static_cast<char32_t>(kEscapedCharacters[i]))) escapes.push_back({next, letter, letter});
  }
  const CharSet plain = characters & ~CharSet{{0, 0x1F}, {'"', '"'}, {'\\', '\\'}};
  return builder.choice({utf8_character(builder, plain, next), builder.text("\\", builder.bytes(escapes))});
}

bool is_one_byte(CharRange range, Encoding encoding) {
  const auto has = [&](char32_t character) { return range.first <= character && character <= range.last; };
  return range.last <= kLastAscii && (encoding == Encoding::kUtf8 || (range.first >= ' ' && !has('"') && !has('\\')));
}

NodeId text_states(NetworkBuilder& builder, const Automaton& texts, int max_characters, Encoding encoding, NodeId end) {
  const bool is_counted = max_characters != Pattern::kUnbounded;
  const int max_distance = is_counted ? std::min(max_characters, Automaton::kNever - 1) : Automaton::kNever - 1;
  const std::vector<int> distances = texts.distances();
  std::vector<NodeId> nodes;
  for (const int distance : distances)
    nodes.push_back(distance > max_distance ? Network::kDeadEnd : builder.open_choice());

  for (size_t state = 0; state < nodes.size(); ++state) {
    if (nodes[state] == Network::kDeadEnd) continue;
    builder.work().spend(4 * texts.states[state].moves.size());
    std::map<int, std::vector<CharRange>> ranges_by_target;
    for (const Automaton::Move& move : texts.states[state].moves) {
      if (nodes[move.target] != Network::kDeadEnd) ranges_by_target[move.target].push_back(move.range);
    }
    std::vector<NodeId> options = {texts.states[state].accepts ? end : Network::kDeadEnd};
    for (auto& [target, ranges] : ranges_by_target) {
      const NodeId option = one_character(builder, CharSet(std::move(ranges)), encoding, nodes[target]);
      // A character may come only if the shortest way on from it still fits.
      options.push_back(is_counted ? builder.count_below(max_characters - distances[target], option) : option);
    }
    builder.close_choice(nodes[state], options);
  }
  return nodes[0];
}

}  // namespace

NodeId one_character(NetworkBuilder& builder, const CharSet& characters, Encoding encoding, NodeId next) {
  const std::vector<CharRange>& ranges = characters.ranges();
  if (std::all_of(ranges.begin(), ranges.end(), [&](CharRange range) { return is_one_byte(range, encoding); })) {
    std::vector<Edge> edges;
    for (const auto [first, last] : ranges)
      edges.push_back({next, static_cast<uint8_t>(first), static_cast<uint8_t>(last)});
    return builder.bytes(edges);
  }
  std::string key = encoding == Encoding::kUtf8 ? "character " : "JSON character ";
  key.append(reinterpret_cast<const char*>(ranges.data()), ranges.size() * sizeof(CharRange));
  const auto body = [&](NodeId end) {
    builder.work().spend(100 + 20 * ranges.size());
    return (encoding == Encoding::kUtf8 ? utf8_character : json_character)(builder, characters, end);
  };
  return builder.call(builder.shared_rule(key, body), next);
}

NodeId one_text(NetworkBuilder& builder, const Automaton& texts, int max_characters, Encoding encoding, NodeId next) {
  const auto body = [&](NodeId end) { return text_states(builder, texts, max_characters, encoding, end); };
  return max_characters == Pattern::kUnbounded ? body(next) : builder.call(builder.rule(body), next);
}

std::string json_quoted(std::string_view text) {
  std::string result = "\"";
  for (const char character : text) {
    const auto byte = static_cast<uint8_t>(character);
    const size_t escape = character == '/' ? std::string_view::npos : kEscapedCharacters.find(character);
    if (escape != std::string_view::npos) {
      result += {'\\', kEscapeLetters[escape]};
    } else if (byte < ' ') {
      result += {'\\', 'u', '0', '0', "01"[byte / 16], "0123456789abcdef"[byte % 16]};
    } else {
      result += character;
    }
  }
  return result + '"';
}

}  // namespace outrider::engine::grammar
