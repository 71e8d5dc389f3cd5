// Gemma 4: windowed and full attention with heads of different sizes, and a norm on both sides of every block. The
// mixture adds experts beside its dense blocks. The small models share caches and give each layer an input of its own.
#include <cmath>

#include "engine/concat.h"
#include "engine/models/blocks.h"
#include "engine/models/families.h"

namespace outrider::engine {
namespace {

VectorId stream_vector(HeaderReader& header, int layer, const char* name) {
  return header.vector(layer_tensor(layer, name), {header.model().width});
}

// Neither rope_freqs nor any scaling applies within a window.
RopeDescription describe_window_rope(HeaderReader& header, int head_size, RopePairs /*pairs*/) {
  const int num_pairs = header.integer("rope.dimension_count_swa", {2, head_size, 2}, head_size) / 2;
  const double base = header.positive_number("rope.freq_base_swa", 10000);
  const auto write_frequencies = [=](std::span<float> values) {
    for (int pair = 0; pair < num_pairs; ++pair)
      values[pair] = static_cast<float>(std::pow(base, -1.0 * pair / num_pairs));
  };
  return {.num_pairs = num_pairs,
          .frequencies = header.add_vector({.num_values = num_pairs, .transform = write_frequencies})};
}

const AttentionBlock& find_last_cache(const ModelDescription& owner, bool is_ring, int reading_layer) {
  for (auto layer = owner.layers.rbegin(); layer != owner.layers.rend(); ++layer) {
    const auto* block = std::get_if<AttentionBlock>(&layer->mixer);
    if (block != nullptr && block->has_ring() == is_ring && !block->reads_only) return *block;
  }
  throw ModelError(concat("layer ", reading_layer, " has no keys of its own, and there is no ",
                          is_ring ? "windowed" : "full", " layer whose keys it could read"));
}

// `owner` is null for a layer with a cache of its own.
AttentionBlock describe_gemma_attention(HeaderReader& header, int layer, const ModelDescription* owner) {
  AttentionOptions options{.head_norms = true, .keys_double_as_values = true};
  const bool slides = header.layer_integer("attention.sliding_window_pattern", layer, {0, 1}) == 1;
  if (slides) {
    options.window = header.integer("attention.sliding_window", {1, kMaxTrainedContextTokens});
    options.length_suffix = "_swa";
    options.describe_rope = describe_window_rope;
  }
  if (owner != nullptr) options.source = &find_last_cache(*owner, slides, layer);
  AttentionBlock block = describe_attention(header, layer, options);
  block.score_scale = 1;
  block.norms_values = !block.reads_only;
  return block;
}

ExpertsBlock describe_mixture(HeaderReader& header, int layer, const DenseBlock& dense) {
  ExpertsBlock block = describe_experts(header, layer, /*shared_width=*/0, kernels::Activation::kGelu);
  block.expert_scales = header.vector(layer_tensor(layer, "ffn_down_exps.scale"), {block.shape.num_experts});
  const VectorId router_norm = stream_vector(header, layer, "ffn_gate_inp.scale");
  header.model().vectors[static_cast<size_t>(router_norm)].transform = [](std::span<float> values) {
    for (float& value : values) value /= std::sqrt(static_cast<float>(values.size()));
  };
  block.branch = {.dense = dense,
                  .dense_output_norm = stream_vector(header, layer, "post_ffw_norm_1.weight"),
                  .router_norm = router_norm,
                  .experts_input_norm = stream_vector(header, layer, "pre_ffw_norm_2.weight"),
                  .experts_output_norm = stream_vector(header, layer, "post_ffw_norm_2.weight")};
  return block;
}

LayerInputBlock describe_layer_input(HeaderReader& header, int layer, int slice_width) {
  const int width = header.model().width;
  return {.gate = header.linear({{layer_tensor(layer, "inp_gate"), slice_width}}, width),
          .output = header.linear({{layer_tensor(layer, "proj"), width}}, slice_width),
          .output_norm = stream_vector(header, layer, "post_norm.weight")};
}

LayerDescription describe_gemma_layer(HeaderReader& header, int layer, const ModelDescription* owner) {
  LayerDescription result{.mixer_norm = stream_vector(header, layer, "attn_norm.weight"),
                          .mixer = describe_gemma_attention(header, layer, owner),
                          .feed_forward_norm = stream_vector(header, layer, "ffn_norm.weight"),
                          .feed_forward = describe_dense(header, layer, kernels::Activation::kGelu),
                          .mixer_output_norm = stream_vector(header, layer, "post_attention_norm.weight"),
                          .feed_forward_output_norm = stream_vector(header, layer, "post_ffw_norm.weight")};
  if (header.has_tensor(layer_tensor(layer, "ffn_gate_inp.weight"))) {
    result.feed_forward = describe_mixture(header, layer, std::get<DenseBlock>(result.feed_forward));
  }
  if (const auto& inputs = header.model().layer_inputs) {
    result.layer_input = describe_layer_input(header, layer, inputs->slice_width);
  }
  const std::string scale = layer_tensor(layer, "layer_output_scale.weight");
  if (header.has_tensor(scale)) result.scale = header.vector(scale, {1});
  return result;
}

}  // namespace

void describe_gemma4_trunk(HeaderReader& header, int num_layers) {
  ModelDescription& model = header.model();
  model.embedding_gain = std::sqrt(static_cast<float>(model.width));
  if (header.metadata().number(header.full_key("final_logit_softcapping")).value_or(0) != 0) {
    model.logit_cap = static_cast<float>(header.positive_number("final_logit_softcapping"));
  }
  const int slice_width = header.integer("embedding_length_per_layer_input", {0, kMaxWidth / num_layers, 8}, 0);
  if (slice_width == 0) return;
  const int row_width = slice_width * num_layers;
  model.layer_inputs = {.table = header.stacked_matrix({{"per_layer_token_embd", model.vocab_size}}, row_width),
                        .projection = header.linear({{"per_layer_model_proj", row_width}}, model.width),
                        .norm = header.vector("per_layer_proj_norm.weight", {slice_width}),
                        .slice_width = slice_width};
}

LayerDescription describe_gemma4_layer(HeaderReader& header, int layer) {
  const int num_layers = header.integer("block_count", {1, kMaxLayers});
  const int first_reading_layer = num_layers - header.integer("attention.shared_kv_layers", {0, num_layers - 1}, 0);
  return describe_gemma_layer(header, layer, layer >= first_reading_layer ? &header.model() : nullptr);
}

LayerDescription describe_gemma4_reading_layer(HeaderReader& header, int layer, const ModelDescription& owner) {
  return describe_gemma_layer(header, layer, &owner);
}

}  // namespace outrider::engine
