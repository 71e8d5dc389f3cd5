#include "engine/text/added_tokens.h"

#include <algorithm>

#include "engine/text/utf8.h"

namespace outrider::engine {
namespace {

// Searching costs up to this for each byte of text.
constexpr size_t kMaxSpellingBytes = 512;

uint64_t edge_key(uint32_t parent, char byte) { return uint64_t{parent} << 8U | static_cast<unsigned char>(byte); }

// Vocabularies often give such tags the type of ordinary additions, like runs of spaces or <table>.
bool is_framing_tag(std::string_view spelling) {
  const bool is_tag =
      (spelling.starts_with('<') && spelling.ends_with('>')) || (spelling.starts_with('[') && spelling.ends_with(']'));
  constexpr std::string_view kSigns[] = {"|", "｜", "think", "THINK", "tool", "TOOL", "function", "arg_"};
  return is_tag && std::ranges::any_of(
                       kSigns, [&](std::string_view sign) { return spelling.find(sign) != std::string_view::npos; });
}

bool overlaps(ByteRange range, std::span<const ByteRange> ranges) {
  const auto next = std::ranges::upper_bound(ranges, range.begin, {}, &ByteRange::end);
  return next != ranges.end() && next->begin < range.end;
}

size_t num_leading_space_bytes(std::string_view text) {
  std::string_view rest = text;
  while (!rest.empty() && is_white_space(first_character(rest).code))
    rest.remove_prefix(first_character(rest).num_bytes);
  return text.size() - rest.size();
}

size_t num_trailing_space_bytes(std::string_view text) {
  std::string_view rest = text;
  while (!rest.empty() && is_white_space(last_character(rest).code)) rest.remove_suffix(last_character(rest).num_bytes);
  return text.size() - rest.size();
}

}  // namespace

AddedTokens::AddedTokens(const Metadata& metadata, const Vocabulary& vocabulary) {
  std::vector<TokenId> strip_left = vocabulary.read_ids(metadata, tokenizer_keys::kLeftStripTokens);
  std::vector<TokenId> strip_right = vocabulary.read_ids(metadata, tokenizer_keys::kRightStripTokens);
  std::ranges::sort(strip_left);
  std::ranges::sort(strip_right);
  for (TokenId token = 0; token < vocabulary.size(); ++token) {
    if (!vocabulary.is_control(token) && vocabulary.type(token) != TokenType::kUserDefined) continue;
    const std::string_view spelling = vocabulary.piece(token);
    if (spelling.empty()) continue;
    if (spelling.size() > kMaxSpellingBytes) {
      throw ModelError("added token " + std::to_string(token) + " is longer than " + std::to_string(kMaxSpellingBytes) +
                       " bytes");
    }
    insert(spelling) = {token, vocabulary.is_control(token), is_framing_tag(spelling),
                        std::ranges::binary_search(strip_left, token), std::ranges::binary_search(strip_right, token)};
  }
}

AddedTokens::Node& AddedTokens::insert(std::string_view spelling) {
  first_bytes_.set(static_cast<unsigned char>(spelling[0]));
  uint32_t node = 0;
  for (const char byte : spelling) {
    const auto [edge, is_new] = edges_.emplace(edge_key(node, byte), static_cast<uint32_t>(nodes_.size()));
    if (is_new) nodes_.emplace_back();
    node = edge->second;
  }
  return nodes_[node];
}

std::pair<const AddedTokens::Node*, size_t> AddedTokens::longest_at(std::string_view text, size_t begin,
                                                                    const EncodeOptions& options) const {
  std::pair<const Node*, size_t> longest{nullptr, begin};
  uint32_t index = 0;
  for (size_t end = begin + 1; end <= text.size(); ++end) {
    const auto edge = edges_.find(edge_key(index, text[end - 1]));
    if (edge == edges_.end()) break;
    index = edge->second;
    const Node& node = nodes_[index];
    if (node.token == kNoToken || (node.is_control && !options.parse_special)) continue;
    if ((node.is_control || node.is_framing) && overlaps({begin, end}, options.literal_ranges)) continue;
    longest = {&node, end};
  }
  return longest;
}

std::optional<AddedTokens::Match> AddedTokens::find(std::string_view text, size_t position,
                                                    const EncodeOptions& options) const {
  for (size_t begin = position; begin < text.size(); ++begin) {
    if (!first_bytes_[static_cast<unsigned char>(text[begin])]) continue;
    const auto [node, end] = longest_at(text, begin, options);
    if (node == nullptr) continue;
    Match match{node->token, {begin, end}};
    if (node->strips_left) match.range.begin -= num_trailing_space_bytes(text.substr(position, begin - position));
    if (node->strips_right) match.range.end += num_leading_space_bytes(text.substr(end));
    return match;
  }
  return std::nullopt;
}

}  // namespace outrider::engine
