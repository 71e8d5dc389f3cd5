#include "engine/text/merger.h"

#include <algorithm>
#include <cmath>

#include "engine/formats/printable.h"
#include "engine/text/utf8.h"

namespace outrider::engine {
namespace {

namespace keys = tokenizer_keys;

constexpr size_t kMaxMerges = size_t{1} << 24U;  // ranks are floats, and exact up to here

uint64_t pair_key(TokenId left, TokenId right) {
  return uint64_t{static_cast<uint32_t>(left)} << 32U | static_cast<uint32_t>(right);
}

constexpr auto kComesLater = [](const Merger::Candidate& a, const Merger::Candidate& b) {
  return a.rank != b.rank ? a.rank > b.rank : a.left > b.left;
};

}  // namespace

Merger::Merger(const Metadata& metadata, const Vocabulary& vocabulary, bool uses_scores)
    : vocabulary_(vocabulary), unknown_(vocabulary.find_unknown(metadata)) {
  if (uses_scores && metadata.numbers(keys::kScores) != nullptr) {
    scores_ = vocabulary.read_scores(metadata);
  } else if (const auto* merges = metadata.texts(keys::kMerges)) {
    read_merges(*merges);
  } else {
    throw ModelError(std::string(uses_scores ? keys::kScores : keys::kMerges) + " is missing");
  }
}

void Merger::read_merges(const std::vector<std::string>& merges) {
  if (merges.size() > kMaxMerges) throw ModelError(std::string(keys::kMerges) + " has too many entries");
  merges_.reserve(merges.size());
  std::string bytes;
  for (size_t rank = 0; rank < merges.size(); ++rank) {
    const std::string_view merge = merges[rank];
    const auto fault = [&](const char* cause) {
      return ModelError("the tokenizer's merge " + std::to_string(rank) + ", " + printable(merge) + ", " + cause);
    };
    const size_t space = merge.find(' ', 1);
    if (space == std::string_view::npos) throw fault("is not a pair");
    bytes.clear();
    vocabulary_.append_bytes(bytes, merge.substr(0, space));
    const size_t num_left_bytes = bytes.size();
    vocabulary_.append_bytes(bytes, merge.substr(space + 1));
    const TokenId left = vocabulary_.find(std::string_view(bytes).substr(0, num_left_bytes));
    const TokenId right = vocabulary_.find(std::string_view(bytes).substr(num_left_bytes));
    const TokenId joined = vocabulary_.find(bytes);
    if (left == kNoToken || right == kNoToken || joined == kNoToken) throw fault("names a token that does not exist");
    if (!vocabulary_.is_control(joined)) merges_[pair_key(left, right)] = {static_cast<float>(rank), joined};
  }
}

TokenId Merger::find_ordinary(std::string_view bytes) const {
  const TokenId token = vocabulary_.find(bytes);
  return token == kNoToken || vocabulary_.is_control(token) ? kNoToken : token;
}

void Merger::start_symbols(std::string_view word, std::vector<Symbol>& symbols) const {
  symbols.clear();
  for (uint32_t begin = 0, end = 0; begin < word.size(); begin = end) {
    TokenId token = kNoToken;
    if (vocabulary_.byte_level()) {
      end = begin + 1;
      token = vocabulary_.byte_token(word[begin]);
      if (token == kNoToken) continue;  // as in Hugging Face's; SmolLM2 lacks some control bytes
    } else {
      end = begin + static_cast<uint32_t>(first_character(word.substr(begin)).num_bytes);
      token = find_ordinary(word.substr(begin, end - begin));
    }
    const auto index = static_cast<int32_t>(symbols.size());
    symbols.push_back({token, index - 1, index + 1, begin, end});
  }
  if (!symbols.empty()) symbols.back().next = -1;
}

std::optional<Merger::Merge> Merger::find_merge(std::string_view word, const Symbol& left, const Symbol& right) const {
  if (scores_.empty()) {
    const auto merge = merges_.find(pair_key(left.token, right.token));
    return merge == merges_.end() ? std::nullopt : std::optional(merge->second);
  }
  const TokenId token = find_ordinary(word.substr(left.begin, right.end - left.begin));
  return token == kNoToken ? std::nullopt : std::optional(Merge{-scores_[token], token});
}

void Merger::append_unknown(std::string_view character, std::vector<TokenId>& tokens) const {
  if (std::ranges::all_of(character, [&](char byte) { return vocabulary_.byte_token(byte) != kNoToken; })) {
    for (const char byte : character) tokens.push_back(vocabulary_.byte_token(byte));
  } else if (unknown_ && (tokens.empty() || tokens.back() != *unknown_)) {
    tokens.push_back(*unknown_);
  }
}

void Merger::encode(std::string_view word, Workspace& workspace, std::vector<TokenId>& tokens) const {
  std::vector<Symbol>& symbols = workspace.symbols;
  std::vector<Candidate>& heap = workspace.heap;
  start_symbols(word, symbols);
  const auto consider = [&](int32_t left) {
    if (left < 0 || symbols[left].next < 0) return;
    const Symbol& right = symbols[symbols[left].next];
    if (const std::optional<Merge> merge = find_merge(word, symbols[left], right)) {
      heap.push_back({merge->rank, merge->token, left, right.end});
      std::push_heap(heap.begin(), heap.end(), kComesLater);
    }
  };
  for (int32_t left = 0; left < std::ssize(symbols); ++left) consider(left);

  while (!heap.empty()) {
    std::pop_heap(heap.begin(), heap.end(), kComesLater);
    const Candidate best = heap.back();
    heap.pop_back();
    Symbol& left = symbols[best.left];
    if (left.begin == left.end || left.next < 0 || symbols[left.next].end != best.end) continue;
    Symbol& right = symbols[left.next];
    left = {best.token, left.previous, right.next, left.begin, right.end};
    if (right.next >= 0) symbols[right.next].previous = best.left;
    right.end = right.begin;
    consider(left.previous);
    consider(best.left);
  }

  for (const Symbol& symbol : symbols) {
    if (symbol.begin == symbol.end) continue;
    if (symbol.token != kNoToken) {
      tokens.push_back(symbol.token);
    } else {
      append_unknown(word.substr(symbol.begin, symbol.end - symbol.begin), tokens);
    }
  }
}

}  // namespace outrider::engine
