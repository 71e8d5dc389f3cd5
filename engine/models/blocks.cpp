#include "engine/models/blocks.h"

#include <cmath>

#include "engine/concat.h"

namespace outrider::engine {
namespace {

// Backends are prepared for one shape of each block.
void require_same(const HeaderReader& header, const std::string& key, int layer, int value, int earlier_value) {
  if (value == earlier_value) return;
  header.refuse_key(key, concat("is ", value, " in layer ", layer, " and ", earlier_value,
                                " in an earlier one; layers that differ in it are not supported"));
}

kernels::AttentionShape read_attention_shape(const HeaderReader& header, int layer, bool gated) {
  const int num_heads = header.layer_integer("attention.head_count", layer, {1, kMaxHeads});
  const int num_kv_heads = header.layer_integer("attention.head_count_kv", layer, {1, num_heads}, num_heads);
  if (num_heads % num_kv_heads != 0) {
    header.refuse_key("attention.head_count_kv",
                      concat("is ", num_kv_heads, ", which does not divide the ", num_heads, " query heads"));
  }
  const int head_size = header.integer("attention.key_length", kHeadSizeRange, header.model().width / num_heads);
  if (header.integer("attention.value_length", kHeadSizeRange, head_size) != head_size) {
    header.refuse_key("attention.value_length", "differs from the key length, which is not supported");
  }
  if (const auto& earlier = header.model().attention) {
    require_same(header, "attention.head_count", layer, num_heads, earlier->num_heads);
    require_same(header, "attention.head_count_kv", layer, num_kv_heads, earlier->num_kv_heads);
  }
  return {num_heads, num_kv_heads, head_size, gated};
}

// The matrices and the biases are each either fused or separate.
Linear describe_qkv(HeaderReader& header, int layer, const kernels::AttentionShape& shape) {
  const int kv_width = shape.num_kv_heads * shape.head_size;
  const std::vector<NamedRows> fused{{layer_tensor(layer, "attn_qkv"), shape.input_width()}};
  const std::vector<NamedRows> separate{{layer_tensor(layer, "attn_q"), shape.query_width()},
                                        {layer_tensor(layer, "attn_k"), kv_width},
                                        {layer_tensor(layer, "attn_v"), kv_width}};
  const auto parts_with = [&](const char* suffix) {
    return header.has_tensor(fused.front().name + suffix) ? fused : separate;
  };
  return {header.stacked_matrix(parts_with(".weight"), header.model().width), header.bias(parts_with(".bias"))};
}

// All attention layers share the first one's frequencies.
RopeDescription shared_rope(HeaderReader& header, int head_size, RopePairs pairs) {
  for (const LayerDescription& layer : header.model().layers) {
    if (const auto* block = std::get_if<AttentionBlock>(&layer.mixer)) return block->rope;
  }
  return describe_rope(header, head_size, pairs);
}

kernels::ExpertsShape read_experts_shape(const HeaderReader& header, int layer, int shared_width) {
  const int num_experts = header.integer("expert_count", {1, kMaxExperts});
  const int num_used = header.layer_integer("expert_used_count", layer, {1, num_experts});
  // Without a key of its own, the experts' width is feed_forward_length; in qwen3moe that counts all used experts.
  const bool has_own_key = header.has_key("expert_feed_forward_length");
  const std::string width_key = has_own_key ? "expert_feed_forward_length" : "feed_forward_length";
  const int divisor = !has_own_key && header.model().architecture != "llama" ? num_used : 1;
  const int expert_width = header.layer_integer(width_key, layer, {8, kMaxWidth, 8 * divisor}) / divisor;
  if (const auto& earlier = header.model().experts) {
    require_same(header, "expert_used_count", layer, num_used, earlier->num_used);
    require_same(header, width_key, layer, expert_width, earlier->expert_width);
  }
  return {header.model().width, num_experts, num_used, expert_width, shared_width};
}

}  // namespace

std::string layer_tensor(int layer, const std::string& name) { return "blk." + std::to_string(layer) + "." + name; }

AttentionBlock describe_attention(HeaderReader& header, int layer, const AttentionOptions& options) {
  ModelDescription& model = header.model();
  AttentionBlock block{.shape = read_attention_shape(header, layer, options.gated)};
  block.input = describe_qkv(header, layer, block.shape);
  if (options.head_norms) {
    block.query_norm = header.vector(layer_tensor(layer, "attn_q_norm.weight"), {block.shape.head_size});
    block.key_norm = header.vector(layer_tensor(layer, "attn_k_norm.weight"), {block.shape.head_size});
  }
  block.rope = shared_rope(header, block.shape.head_size, options.rope_pairs);
  block.output = header.linear({{layer_tensor(layer, "attn_output"), model.width}}, block.shape.output_width());
  block.head_norm_epsilon = model.epsilon;
  block.score_scale = 1 / std::sqrt(static_cast<float>(block.shape.head_size));
  block.cache_index = model.num_attention_layers++;
  model.attention = block.shape;
  return block;
}

DenseBlock describe_dense(HeaderReader& header, int layer) {
  const int width = header.model().width;
  const int hidden_width = header.layer_integer("feed_forward_length", layer, kWidthRange);
  return {{header.gated_matrix(layer_tensor(layer, "ffn_gate"), layer_tensor(layer, "ffn_up"), width, hidden_width)},
          header.linear({{layer_tensor(layer, "ffn_down"), width}}, hidden_width)};
}

ExpertsBlock describe_experts(HeaderReader& header, int layer, int shared_width) {
  const auto name = [layer](const char* suffix) { return layer_tensor(layer, suffix); };
  const kernels::ExpertsShape shape = read_experts_shape(header, layer, shared_width);
  ExpertsBlock block{.shape = shape};

  std::vector<NamedRows> router{{name("ffn_gate_inp"), shape.num_experts}};
  if (shared_width > 0) router.push_back({name("ffn_gate_inp_shexp"), 1});
  block.router = header.stacked_matrix(router, shape.width);
  if (header.has_tensor(name("ffn_gate_up_exps.weight"))) {
    block.gate_up =
        header.fused_gated_matrix(name("ffn_gate_up_exps"), shape.width, shape.expert_width, shape.num_experts);
  } else {
    block.gate_up = header.gated_matrix(name("ffn_gate_exps"), name("ffn_up_exps"), shape.width, shape.expert_width,
                                        shape.num_experts);
  }
  block.down = header.stacked_matrix({{name("ffn_down_exps"), shape.width}}, shape.expert_width, shape.num_experts);
  if (shared_width > 0) {
    block.shared_gate_up = header.gated_matrix(name("ffn_gate_shexp"), name("ffn_up_shexp"), shape.width, shared_width);
    block.shared_down = header.stacked_matrix({{name("ffn_down_shexp"), shape.width}}, shared_width);
  }
  header.model().experts = shape;
  return block;
}

LayerDescription describe_base_layer(HeaderReader& header, int layer, const AttentionOptions& options,
                                     bool has_experts) {
  const int width = header.model().width;
  LayerDescription result{.mixer_norm = header.vector(layer_tensor(layer, "attn_norm.weight"), {width}),
                          .mixer = describe_attention(header, layer, options),
                          .feed_forward_norm = header.vector(layer_tensor(layer, "ffn_norm.weight"), {width})};
  if (has_experts) {
    result.feed_forward = describe_experts(header, layer, /*shared_width=*/0);
  } else {
    result.feed_forward = describe_dense(header, layer);
  }
  return result;
}

}  // namespace outrider::engine
