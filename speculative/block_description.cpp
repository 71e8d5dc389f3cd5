// DSpark and DFlash: a few Qwen3 layers that fill in a block of mask tokens, given taps of the target's stream.
#include <algorithm>
#include <array>
#include <string_view>

#include "engine/concat.h"
#include "engine/formats/printable.h"
#include "engine/models/blocks.h"
#include "speculative/draft_reader.h"

namespace outrider::speculative {
namespace {

using engine::concat;
using engine::HeaderReader;
using engine::ModelError;
using engine::printable;

constexpr int kDflashBlockSize = 16;
constexpr int kMaxBlockSize = 1024;
constexpr const char* kMaskKey = "tokenizer.ggml.mask_token_id";

// A part of a key's or a tensor's name that gives away a network which shares the architecture's name.
struct Mark {
  std::string_view name;
  const char* network;
};

constexpr const char* kGemma = "a draft with a Gemma backbone";
constexpr auto kKeyMarks = std::to_array<Mark>({{"dflash.conv_kernel_size", "a DFlash2 draft"},
                                                {"lilicorr.", "a LiLiCorr draft"},
                                                {"dflash.hyper_connection.count", "a draft with hyper-connections"},
                                                {"dflash.attention.kv_lora_rank", "a draft with latent attention"},
                                                {"dflash.final_logit_softcapping", kGemma}});
constexpr auto kTensorMarks = std::to_array<Mark>({{"selector_hidden.", "a DFlash2 draft"},
                                                   {"joint_proj.", "a draft with a recurrent head"},
                                                   {".attn_sinks", "a draft with attention sinks"},
                                                   {".post_attention_norm.", kGemma},
                                                   {".post_ffw_norm.", kGemma},
                                                   {".layer_output_scale", kGemma}});

void refuse_marked(std::span<const Mark> marks, const char* noun, const std::string& name) {
  for (const Mark& mark : marks) {
    if (name.find(mark.name) == std::string::npos) continue;
    throw ModelError(concat(noun, " ", printable(name), " marks ", mark.network, ", which is not supported"));
  }
}

void refuse_other_networks(const engine::ModelFile& file) {
  for (const auto& [key, value] : file.metadata().values()) {
    const bool is_unset = value == engine::Metadata::Value(int64_t{0}) || value == engine::Metadata::Value(0.0);
    if (!is_unset) refuse_marked(kKeyMarks, "key", key);
  }
  for (const engine::TensorInfo& tensor : file.tensors()) refuse_marked(kTensorMarks, "tensor", tensor.name);
  const std::string activation = file.metadata().text("dflash.hidden_activation").value_or("silu");
  if (activation != "silu") {
    throw ModelError(concat("key dflash.hidden_activation is ", printable(activation), ", but only silu is supported"));
  }
}

// Files write 0 for a scale that is not set.
float read_scale(const HeaderReader& header, const std::string& key, float fallback) {
  if (header.metadata().number(header.full_key(key)).value_or(0) == 0) return fallback;
  return static_cast<float>(header.positive_number(key));
}

std::vector<int> read_taps(const HeaderReader& header, int num_target_layers) {
  const std::vector<int64_t>* layers = header.metadata().integers(header.full_key("target_layers"));
  if (layers == nullptr || layers->empty()) header.refuse_key("target_layers", "is missing or empty");
  std::vector<int> taps;
  for (const int64_t layer : *layers) {
    if (layer < 0 || layer >= num_target_layers) {
      header.refuse_key("target_layers", concat("taps the input of layer ", layer,
                                                ", but the target's layers are 0 to ", num_target_layers - 1));
    }
    if (std::ranges::count(taps, layer) > 0) header.refuse_key("target_layers", concat("lists ", layer, " twice"));
    taps.push_back(static_cast<int>(layer));
  }
  if (std::ssize(taps) * header.model().width > engine::kMaxWidth) header.refuse_key("target_layers", "is too long");
  return taps;
}

TokenId read_mask_token(const HeaderReader& header) {
  const std::optional<int64_t> token = header.metadata().integer(kMaskKey);
  if (!token) throw ModelError(concat("key ", kMaskKey, " is missing"));
  if (*token < 0 || *token >= header.model().vocab_size) {
    throw ModelError(concat("key ", kMaskKey, " is ", *token, ", which is not a token of the target"));
  }
  return static_cast<TokenId>(*token);
}

// Few drafts scale their embeddings, so those pay for a product rather than every backend for an op.
std::optional<engine::MatrixId> read_embedding_scale(HeaderReader& header) {
  const float scale = read_scale(header, "embedding_scale", 1);
  if (scale == 1) return std::nullopt;
  const int width = header.model().width;
  engine::MatrixSource source;
  source.spec.parts.push_back({DType::kF32, width});
  source.spec.num_inputs = width;
  source.parts.push_back({"embedding_scale"});
  source.diagonal = scale;
  return header.add_matrix(std::move(source));
}

void read_layers(DraftReader& reader) {
  HeaderReader& header = reader.header();
  const int num_layers = header.integer("block_count", {1, engine::kMaxLayers});
  const int window = header.integer("attention.sliding_window", {0, engine::kMaxTrainedContextTokens}, 0);
  const bool is_causal = header.metadata().boolean(header.full_key("attention.causal")).value_or(false);
  for (int layer = 0; layer < num_layers; ++layer) {
    engine::AttentionBlock& block =
        reader.add_layer(describe_base_layer(header, layer, {.head_norms = true}, /*has_experts=*/false));
    block.score_scale = read_scale(header, "attention.scale", block.score_scale);
    block.window = header.layer_integer("attention.sliding_window_pattern", layer, {0, 1}, 1) * window;
    block.sees_whole_run = !is_causal;
  }
}

// Scaling attention's input scales only its values: the heads' norms undo it for queries and keys, and do so exactly
// once their epsilon is scaled to match.
void fold_value_scale(engine::ModelDescription& network, engine::VectorId fusion_norm, float scale) {
  const auto scale_vector = [&](engine::VectorId id) {
    network.vectors[static_cast<size_t>(id)].transform = [scale](std::span<float> values) {
      for (float& value : values) value *= scale;
    };
  };
  scale_vector(fusion_norm);
  for (engine::LayerDescription& layer : network.layers) {
    scale_vector(layer.mixer_norm);
    std::get<engine::AttentionBlock>(layer.mixer).head_norm_epsilon *= scale * scale;
  }
}

void read_dspark_heads(DraftReader& reader, int64_t rank, BlockDraft& block) {
  HeaderReader& header = reader.header();
  if (rank > engine::kMaxWidth || rank % engine::kWidthRange.multiple_of != 0) {
    throw ModelError(concat("tensor markov_w1.weight has rank ", rank, ", but it must be a multiple of ",
                            engine::kWidthRange.multiple_of, " up to ", engine::kMaxWidth));
  }
  block.markov_in = header.stacked_matrix({{"markov_w1", header.model().vocab_size}}, static_cast<int>(rank));
  block.markov_out = header.stacked_matrix({{"markov_w2", reader.num_head_outputs()}}, static_cast<int>(rank));
  if (!header.has_tensor("conf_proj.weight")) return;
  block.confidence_weight = header.vector("conf_proj.weight", {header.model().width + rank});
  block.confidence_bias = header.bias({{"conf_proj", 1}});
}

}  // namespace

DraftDescription describe_block_draft(const engine::ModelFile& file, const TargetHeader& target) {
  refuse_other_networks(file);
  DraftDescription draft{.type = recognise_draft(file)};
  DraftReader reader(file, target, draft);
  HeaderReader& header = reader.header();
  if (read_scale(header, "logit_scale", 1) != 1) header.refuse_key("logit_scale", "is set, which is not supported");
  const bool is_dspark = draft.type == config::DraftType::kDspark;
  const int width = target.model.width;

  BlockDraft block{.taps = read_taps(header, static_cast<int>(target.model.layers.size())),
                   .mask_token = read_mask_token(header),
                   .embedding_scale = read_embedding_scale(header)};
  const bool starts_at_anchor =
      is_dspark && header.metadata().boolean(header.full_key("sample_from_anchor")).value_or(true);
  block.first_row = starts_at_anchor ? 0 : 1;
  const int block_size = header.integer("block_size", {block.first_row + 1, kMaxBlockSize},
                                        is_dspark ? std::nullopt : std::optional(kDflashBlockSize));
  draft.max_drafts = block_size - block.first_row;

  block.fusion = header.stacked_matrix({{"fc", width}}, static_cast<int>(block.taps.size()) * width);
  block.fusion_norm = header.vector("enc.output_norm.weight", {width});
  read_layers(reader);
  fold_value_scale(draft.network, block.fusion_norm, read_scale(header, "attention.value_scale", 1));
  draft.network.output_norm = header.vector("output_norm.weight", {width});
  if (is_dspark) read_dspark_heads(reader, file.find_tensor("markov_w1.weight")->dims.front(), block);
  reader.read_tables("token_embd", "output");
  reader.refuse_unused_tensors("");
  draft.parts = std::move(block);
  return draft;
}

}  // namespace outrider::speculative
