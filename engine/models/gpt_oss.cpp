// gpt-oss: attention with sinks, in a window in every other layer, and experts with biases and a clamped gate.
#include "engine/models/blocks.h"
#include "engine/models/families.h"

namespace outrider::engine {
namespace {

// The pattern is a flag for each layer, or a period whose last layer sees everything. A period of 0 has no such layer.
int read_alternating_window(const HeaderReader& header, int layer) {
  const std::string pattern = "attention.sliding_window_pattern";
  const int window = header.integer("attention.sliding_window", {1, kMaxTrainedContextTokens});
  if (std::get_if<std::vector<int64_t>>(header.metadata().find(header.full_key(pattern))) != nullptr) {
    return header.layer_integer(pattern, layer, {0, 1}) * window;
  }
  const int period = header.integer(pattern, {0, kMaxLayers}, 2);
  return period > 0 && (layer + 1) % period == 0 ? 0 : window;
}

AttentionBlock describe_sink_attention(HeaderReader& header, int layer) {
  const double base = header.positive_number("rope.freq_base", 10000);
  if (header.positive_number("rope.freq_base_swa", base) != base) {
    header.refuse_key("rope.freq_base_swa", "differs from the other layers' base, which is not supported");
  }
  AttentionBlock block = describe_attention(header, layer, {.window = read_alternating_window(header, layer)});
  block.sinks = header.vector(layer_tensor(layer, "attn_sinks.weight"), {block.shape.num_heads});
  return block;
}

ExpertsBlock describe_biased_experts(HeaderReader& header, int layer) {
  const auto name = [layer](const char* suffix) { return layer_tensor(layer, suffix); };
  ExpertsBlock block = describe_experts(header, layer, /*shared_width=*/0, kernels::Activation::kClampedSilu);
  const kernels::ExpertsShape& shape = block.shape;
  block.router_bias = header.vector(name("ffn_gate_inp.bias"), {shape.num_experts});
  block.down_bias = header.vector(name("ffn_down_exps.bias"), {shape.width, shape.num_experts});
  VectorSource pairs;
  for (const char* half : {"ffn_gate_exps.bias", "ffn_up_exps.bias"}) {
    const TensorInfo& tensor = header.take_tensor(name(half), {shape.expert_width, shape.num_experts});
    pairs.pieces.push_back({.tensor = tensor.name, .offset = static_cast<int>(pairs.pieces.size()), .stride = 2});
    pairs.num_values += HeaderReader::count_vector_values(tensor);
  }
  block.gate_up_bias = header.add_vector(std::move(pairs));
  return block;
}

}  // namespace

LayerDescription describe_gpt_oss_layer(HeaderReader& header, int layer) {
  const int width = header.model().width;
  return {.mixer_norm = header.vector(layer_tensor(layer, "attn_norm.weight"), {width}),
          .mixer = describe_sink_attention(header, layer),
          .feed_forward_norm = header.vector(layer_tensor(layer, "post_attention_norm.weight"), {width}),
          .feed_forward = describe_biased_experts(header, layer)};
}

}  // namespace outrider::engine
