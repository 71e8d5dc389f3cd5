// Qwen3.5: gated delta-net layers with a gated attention layer among every few.
#include "engine/concat.h"
#include "engine/models/blocks.h"
#include "engine/models/families.h"

namespace outrider::engine {
namespace {

constexpr int kMaxConvTaps = 16;

bool is_recurrent(const HeaderReader& header, int layer) {
  if (header.has_tensor(layer_tensor(layer, "nextn.eh_proj.weight"))) return false;  // the MTP head
  if (header.has_key("attention.recurrent_layers")) {
    return header.layer_integer("attention.recurrent_layers", layer, {0, 1}) == 1;
  }
  return (layer + 1) % header.integer("full_attention_interval", {1, kMaxLayers}, 4) != 0;
}

kernels::DeltaNetShape read_delta_net_shape(const HeaderReader& header) {
  const int num_key_heads = header.integer("ssm.group_count", {1, kMaxHeads});
  const kernels::DeltaNetShape shape{
      .num_key_heads = num_key_heads,
      .num_value_heads = header.integer("ssm.time_step_rank", {1, kMaxHeads, num_key_heads}),
      .head_size = header.integer("ssm.state_size", kHeadSizeRange),
      .conv_taps = header.integer("ssm.conv_kernel", {1, kMaxConvTaps})};
  if (header.integer("ssm.inner_size", {}, shape.output_width()) != shape.output_width()) {
    header.refuse_key("ssm.inner_size", concat("must be ssm.time_step_rank * ssm.state_size = ", shape.output_width()));
  }
  const bool is_reordered = header.metadata().boolean(header.full_key("ssm.v_head_reordered")).value_or(true);
  if (!is_reordered && shape.num_value_heads != num_key_heads) {
    header.refuse_key("ssm.v_head_reordered", "is false, and that order of value heads is not supported");
  }
  return shape;
}

DeltaNetBlock describe_delta_net(HeaderReader& header, int layer) {
  const auto name = [layer](const char* suffix) { return layer_tensor(layer, suffix); };
  ModelDescription& model = header.model();
  const kernels::DeltaNetShape shape = read_delta_net_shape(header);
  model.delta_net = shape;
  // Ollama's converter leaves out the suffix.
  const std::string decay_bias = header.has_tensor(name("ssm_dt")) ? name("ssm_dt") : name("ssm_dt.bias");
  return {.shape = shape,
          .input = header.linear({{name("attn_qkv"), shape.conv_channels()},
                                  {name("attn_gate"), shape.output_width()},
                                  {name("ssm_alpha"), shape.num_value_heads},
                                  {name("ssm_beta"), shape.num_value_heads}},
                                 model.width),
          .conv_weight = header.vector(name("ssm_conv1d.weight"), {shape.conv_taps, shape.conv_channels()}),
          .decay_rate = header.vector(name("ssm_a"), {shape.num_value_heads}),
          .decay_bias = header.vector(decay_bias, {shape.num_value_heads}),
          .norm = header.vector(name("ssm_norm.weight"), {shape.head_size}),
          .output = header.linear({{name("ssm_out"), model.width}}, shape.output_width()),
          .cache_index = model.num_delta_net_layers++};
}

LayerDescription describe_mixer_and_norms(HeaderReader& header, int layer) {
  const int width = header.model().width;
  LayerDescription result{
      .mixer_norm = header.vector(layer_tensor(layer, "attn_norm.weight"), {width}),
      .feed_forward_norm = header.vector(layer_tensor(layer, "post_attention_norm.weight"), {width})};
  if (is_recurrent(header, layer)) {
    result.mixer = describe_delta_net(header, layer);
  } else {
    // rope.dimension_sections shares the pairs among time, height and width, which are all equal for text.
    result.mixer = describe_attention(header, layer, {.head_norms = true, .gated = true});
  }
  return result;
}

}  // namespace

LayerDescription describe_qwen35_layer(HeaderReader& header, int layer) {
  LayerDescription result = describe_mixer_and_norms(header, layer);
  result.feed_forward = describe_dense(header, layer);
  return result;
}

LayerDescription describe_qwen35moe_layer(HeaderReader& header, int layer) {
  LayerDescription result = describe_mixer_and_norms(header, layer);
  result.feed_forward =
      describe_experts(header, layer, header.integer("expert_shared_feed_forward_length", kWidthRange));
  return result;
}

}  // namespace outrider::engine
