#include "engine/models/blocks.h"

#include <array>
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

DType cache_dtype(config::CacheType type) {
  constexpr std::array kTypes{DType::kF16, DType::kBF16, DType::kQ8_0, DType::kQ4_0};  // in the order of CacheType
  return kTypes.at(static_cast<size_t>(type));
}

// Also enters the shape in the model.
kernels::AttentionShape read_attention_shape(const HeaderReader& header, int layer, const AttentionOptions& options) {
  ModelDescription& model = header.model();
  const int num_heads = header.layer_integer("attention.head_count", layer, {1, kMaxHeads});
  const int num_kv_heads = header.layer_integer("attention.head_count_kv", layer, {1, num_heads}, num_heads);
  if (num_heads % num_kv_heads != 0) {
    header.refuse_key("attention.head_count_kv",
                      concat("is ", num_kv_heads, ", which does not divide the ", num_heads, " query heads"));
  }
  const int head_size =
      header.integer(concat("attention.key_length", options.length_suffix), kHeadSizeRange, model.width / num_heads);
  const std::string value_length = concat("attention.value_length", options.length_suffix);
  if (header.integer(value_length, kHeadSizeRange, head_size) != head_size) {
    header.refuse_key(value_length, "differs from the key length, which is not supported");
  }
  std::optional<kernels::AttentionShape>& earlier = options.window > 0 ? model.ring_attention : model.attention;
  if (earlier) {
    require_same(header, "attention.head_count", layer, num_heads, earlier->num_heads);
    require_same(header, "attention.head_count_kv", layer, num_kv_heads, earlier->num_kv_heads);
  }
  return earlier.emplace(kernels::AttentionShape{.num_heads = num_heads,
                                                 .num_kv_heads = num_kv_heads,
                                                 .head_size = head_size,
                                                 .gated = options.gated,
                                                 .ring_window = options.window,
                                                 .key_type = cache_dtype(header.settings().key_type),
                                                 .value_type = cache_dtype(header.settings().value_type)});
}

// The matrices and the biases are each either fused or separate.
Linear describe_qkv(HeaderReader& header, int layer, const kernels::AttentionShape& shape, bool keys_double_as_values) {
  const int kv_width = shape.num_kv_heads * shape.head_size;
  const bool has_values = !keys_double_as_values || header.has_tensor(layer_tensor(layer, "attn_v.weight"));
  const std::vector<NamedRows> fused{{layer_tensor(layer, "attn_qkv"), shape.input_width()}};
  const std::vector<NamedRows> separate{{layer_tensor(layer, "attn_q"), shape.query_width()},
                                        {layer_tensor(layer, "attn_k"), kv_width},
                                        {layer_tensor(layer, has_values ? "attn_v" : "attn_k"), kv_width}};
  const auto parts_with = [&](const char* suffix) {
    return header.has_tensor(fused.front().name + suffix) ? fused : separate;
  };
  return {header.stacked_matrix(parts_with(".weight"), header.model().width), header.bias(parts_with(".bias"))};
}

// For a layer that reads another's cache. Files may keep its own key and value weights all the same.
Linear describe_queries(HeaderReader& header, int layer, const kernels::AttentionShape& shape) {
  const auto name = [layer](const char* suffix) { return layer_tensor(layer, suffix); };
  const int width = header.model().width;
  for (const char* idle : {"attn_k.weight", "attn_v.weight"}) {
    if (header.has_tensor(name(idle)))
      header.take_tensor(name(idle), {width, int64_t{shape.num_kv_heads} * shape.head_size});
  }
  if (header.has_tensor(name("attn_k_norm.weight"))) header.take_tensor(name("attn_k_norm.weight"), {shape.head_size});
  if (!header.has_tensor(name("attn_qkv.weight"))) return header.linear({{name("attn_q"), shape.query_width()}}, width);
  const MatrixId fused = header.stacked_matrix({{name("attn_qkv"), shape.input_width()}}, width);
  header.model().matrices.back().spec.parts.front().num_outputs = shape.query_width();
  return {fused};
}

void share_cache(const HeaderReader& header, int layer, const AttentionBlock& source, AttentionBlock& block) {
  kernels::AttentionShape& shape = block.shape;
  if (shape.num_kv_heads != source.shape.num_kv_heads || shape.head_size != source.shape.head_size) {
    throw ModelError(concat("layer ", layer, " expects ", shape.num_kv_heads, " KV heads of ", shape.head_size,
                            " values, but the cache that it reads has ", source.shape.num_kv_heads, " of ",
                            source.shape.head_size));
  }
  require_same(header, "attention.sliding_window", layer, shape.ring_window, source.shape.ring_window);
  shape.key_type = source.shape.key_type;
  shape.value_type = source.shape.value_type;
  (block.has_ring() ? header.model().ring_attention : header.model().attention) = shape;
  block.reads_only = true;
  block.cache_index = source.cache_index;
  block.cache_layer = source.cache_layer;
}

// Attention layers of one kind share the first one's frequencies.
RopeDescription shared_rope(HeaderReader& header, const AttentionBlock& block, const AttentionOptions& options) {
  for (const LayerDescription& layer : header.model().layers) {
    const auto* earlier = std::get_if<AttentionBlock>(&layer.mixer);
    if (earlier != nullptr && earlier->has_ring() == block.has_ring()) return earlier->rope;
  }
  return options.describe_rope(header, block.shape.head_size, options.rope_pairs);
}

void set_activation(const HeaderReader& header, MatrixId gated, kernels::Activation activation) {
  header.model().matrices[static_cast<size_t>(gated)].spec.activation = activation;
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
  AttentionBlock block{.shape = read_attention_shape(header, layer, options)};
  if (options.source != nullptr) {
    share_cache(header, layer, *options.source, block);
    block.input = describe_queries(header, layer, block.shape);
  } else {
    block.cache_index = block.has_ring() ? model.num_ring_layers++ : model.num_attention_layers++;
    block.cache_layer = layer;
    block.input = describe_qkv(header, layer, block.shape, options.keys_double_as_values);
  }
  if (options.head_norms) {
    const auto head_norm = [&](const char* name) {
      return header.vector(layer_tensor(layer, name), {block.shape.head_size});
    };
    block.query_norm = head_norm("attn_q_norm.weight");
    if (!block.reads_only) block.key_norm = head_norm("attn_k_norm.weight");
  }
  block.rope = shared_rope(header, block, options);
  block.output = header.linear({{layer_tensor(layer, "attn_output"), model.width}}, block.shape.output_width());
  block.head_norm_epsilon = model.epsilon;
  block.score_scale = 1 / std::sqrt(static_cast<float>(block.shape.head_size));
  return block;
}

DenseBlock describe_dense(HeaderReader& header, int layer, kernels::Activation activation) {
  const int width = header.model().width;
  const int hidden_width = header.layer_integer("feed_forward_length", layer, kWidthRange);
  const MatrixId gate_up =
      header.gated_matrix(layer_tensor(layer, "ffn_gate"), layer_tensor(layer, "ffn_up"), width, hidden_width);
  set_activation(header, gate_up, activation);
  return {{gate_up}, header.linear({{layer_tensor(layer, "ffn_down"), width}}, hidden_width)};
}

ExpertsBlock describe_experts(HeaderReader& header, int layer, int shared_width, kernels::Activation activation) {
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
  set_activation(header, block.gate_up, activation);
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
