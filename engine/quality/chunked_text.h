// A text, cut as llama-perplexity cuts it.
#pragma once

#include <span>
#include <vector>

#include "kernels/dtype.h"

namespace outrider::engine {

inline constexpr int kMinChunkTokens = 4;

// Each chunk is read afresh, and only its second half is scored, so that every prediction has some context.
struct ChunkedText {
  int chunk_tokens = 0;
  std::vector<TokenId> tokens;  // whole chunks

  [[nodiscard]] int num_chunks() const { return static_cast<int>(tokens.size() / chunk_tokens); }
  [[nodiscard]] std::span<const TokenId> chunk(int index) const {
    return std::span(tokens).subspan(static_cast<size_t>(index) * chunk_tokens, chunk_tokens);
  }
  // The logits at this position of a chunk, and at all later ones but the last, predict a token that is scored.
  [[nodiscard]] int first_scored_position() const { return chunk_tokens / 2; }
  [[nodiscard]] int scored_per_chunk() const { return chunk_tokens - 1 - first_scored_position(); }
  // 0 or less keeps all.
  void keep_chunks(int max_chunks) {
    if (max_chunks > 0 && max_chunks < num_chunks()) tokens.resize(static_cast<size_t>(max_chunks) * chunk_tokens);
  }
};

}  // namespace outrider::engine
