#include "engine/encoder/bert.h"

#include "engine/concat.h"
#include "engine/formats/printable.h"
#include "engine/memory/placement.h"
#include "engine/models/blocks.h"

namespace outrider::engine {
namespace {

constexpr int64_t kMaxTableValues = int64_t{1} << 28U;

// As kernels::LayerNormOp::weight_and_bias.
VectorId describe_layer_norm(HeaderReader& header, const std::string& name) {
  const int width = header.model().width;
  return header.add_vector({.num_values = 2 * width,
                            .pieces = {{header.take_tensor(name + ".weight", {width}).name},
                                       {header.take_tensor(name + ".bias", {width}).name, width}}});
}

VectorId describe_table(HeaderReader& header, const std::string& name, int64_t num_rows) {
  if (num_rows * header.model().width > kMaxTableValues) {
    throw ModelError(concat("tensor ", name, " would have ", num_rows, " rows, which are too many"));
  }
  return header.vector(name, {header.model().width, num_rows});
}

// llama.cpp's converter writes no such key for these models, nearly all of which use the exact form.
kernels::Activation read_encoder_activation(const HeaderReader& header) {
  const std::string name = header.metadata().text(header.full_key("hidden_activation")).value_or("gelu");
  if (name == "gelu") return kernels::Activation::kExactGelu;
  if (name == "gelu_new" || name == "gelu_fast" || name == "gelu_pytorch_tanh") return kernels::Activation::kGelu;
  header.refuse_key("hidden_activation", "is " + printable(name) + ", but only GELU is supported");
}

EncoderDescription describe_tables(const ModelFile& file, HeaderReader& header) {
  EncoderDescription encoder{
      .positions = describe_table(header, "position_embd.weight", header.model().trained_context_tokens),
      .activation = read_encoder_activation(header)};
  if (const TensorInfo* types = file.find_tensor("token_types.weight")) {
    const int64_t num_types = types->dims.size() > 1 ? types->dims[1] : 1;
    encoder.types = describe_table(header, types->name, num_types);
    encoder.num_types = static_cast<int>(num_types);
  }
  return encoder;
}

DenseBlock describe_ungated(HeaderReader& header, int layer) {
  const int width = header.model().width;
  const int hidden_width = header.layer_integer("feed_forward_length", layer, kWidthRange);
  return {header.linear({{layer_tensor(layer, "ffn_up"), hidden_width}}, width),
          header.linear({{layer_tensor(layer, "ffn_down"), width}}, hidden_width)};
}

// The keys and values last for one step, so -ctk and -ctv would lose accuracy for nothing.
void make_bidirectional(ModelDescription& model) {
  for (LayerDescription& layer : model.layers) {
    auto& block = std::get<AttentionBlock>(layer.mixer);
    block.rope.num_pairs = 0;
    block.shape.is_bidirectional = true;
    block.shape.key_type = block.shape.value_type = DType::kF16;
    model.attention = block.shape;
  }
}

}  // namespace

void describe_bert(const ModelFile& file, HeaderReader& header) {
  ModelDescription& model = header.model();
  if (header.metadata().boolean(header.full_key("attention.causal")).value_or(false)) {
    header.refuse_key("attention.causal", "is true, which is not supported");
  }
  model.epsilon = static_cast<float>(header.positive_number("attention.layer_norm_epsilon"));
  model.encoder = describe_tables(file, header);
  model.embedding = header.stacked_matrix({{"token_embd", model.vocab_size}}, model.width);
  model.head = {model.embedding};  // for rehearsals; no request gets logits

  VectorId norm = describe_layer_norm(header, "token_embd_norm");
  const int num_layers = header.integer("block_count", {1, kMaxLayers});
  for (int layer = 0; layer < num_layers; ++layer) {
    model.layers.push_back({.mixer_norm = norm,
                            .mixer = describe_attention(header, layer, {}),
                            .feed_forward_norm = describe_layer_norm(header, layer_tensor(layer, "attn_output_norm")),
                            .feed_forward = describe_ungated(header, layer)});
    norm = describe_layer_norm(header, layer_tensor(layer, "layer_output_norm"));
  }
  model.output_norm = norm;
  make_bidirectional(model);
}

kernels::LayerNormOp encoder_norm(const ModelDescription& model, const Weights& weights, const StepBuffers& buffers,
                                  int stage) {
  const int layer = layer_of_stage(stage);
  const VectorId norm = layer == std::ssize(model.layers) ? model.output_norm
                        : stage == mixer_stage(layer)     ? model.layers[layer].mixer_norm
                                                          : model.layers[layer].feed_forward_norm;
  kernels::LayerNormOp op{buffers.residual, buffers.normed, model.width, weights[norm], model.epsilon};
  if (stage == mixer_stage(0)) {
    const EncoderDescription& encoder = model.encoder.value();
    op.positions = weights[encoder.positions];
    op.num_positions = model.trained_context_tokens;
    op.types = weights[encoder.types];
    op.num_types = encoder.num_types;
  }
  return op;
}

}  // namespace outrider::engine
