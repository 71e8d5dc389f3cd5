// Descriptions of the blocks that families share.
#pragma once

#include <string>

#include "engine/models/header_reader.h"

namespace outrider::engine {

inline constexpr HeaderReader::Range kWidthRange{8, kMaxWidth, 8};
inline constexpr HeaderReader::Range kHeadSizeRange{8, kMaxHeadSize, 8};

// "blk.3.attn_q"
std::string layer_tensor(int layer, const std::string& name);

enum class RopePairs { kHalves, kAdjacent };

// Adds the frequencies, with rope_freqs and linear or YaRN scaling applied.
RopeDescription describe_rope(HeaderReader& header, int head_size, RopePairs pairs);

struct AttentionOptions {
  RopePairs rope_pairs = RopePairs::kHalves;
  bool head_norms = false;
  bool gated = false;
};

AttentionBlock describe_attention(HeaderReader& header, int layer, const AttentionOptions& options);
DenseBlock describe_dense(HeaderReader& header, int layer);
// `shared_width` is 0 without a shared expert.
ExpertsBlock describe_experts(HeaderReader& header, int layer, int shared_width);

// Attention, then a dense or an expert block, under the usual names.
LayerDescription describe_base_layer(HeaderReader& header, int layer, const AttentionOptions& options,
                                     bool has_experts);

}  // namespace outrider::engine
