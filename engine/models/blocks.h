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

// The model's trained context, or the one that follows if the settings change its YaRN factor.
int stretched_context_tokens(const HeaderReader& header);
// Adds the frequencies, with rope_freqs and linear or YaRN scaling applied. The settings override the file.
RopeDescription describe_rope(HeaderReader& header, int head_size, RopePairs pairs);

struct AttentionOptions {
  RopePairs rope_pairs = RopePairs::kHalves;
  bool head_norms = false;
  bool gated = false;
  int window = 0;                          // if not 0, the cache is a ring
  const char* length_suffix = "";          // of the keys that give the head size
  bool keys_double_as_values = false;      // where there is no attn_v
  const AttentionBlock* source = nullptr;  // the block whose cache this one reads, having none of its own
  RopeDescription (*describe_rope)(HeaderReader&, int head_size, RopePairs) = engine::describe_rope;
};

AttentionBlock describe_attention(HeaderReader& header, int layer, const AttentionOptions& options);
DenseBlock describe_dense(HeaderReader& header, int layer, kernels::Activation activation = kernels::Activation::kSilu);
// `shared_width` is 0 without a shared expert.
ExpertsBlock describe_experts(HeaderReader& header, int layer, int shared_width,
                              kernels::Activation activation = kernels::Activation::kSilu);

// Attention, then a dense or an expert block, under the usual names.
LayerDescription describe_base_layer(HeaderReader& header, int layer, const AttentionOptions& options,
                                     bool has_experts);

}  // namespace outrider::engine
