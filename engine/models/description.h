// What a model is, layer by layer, as read from its header. The plan, the caches and the loader all derive from it.
#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <variant>
#include <vector>

#include "config/model_settings.h"
#include "engine/formats/model_file.h"
#include "kernels/ops.h"

namespace outrider::engine {

// Indices into ModelDescription::matrices and ::vectors.
enum class MatrixId : size_t {};
enum class VectorId : size_t {};

struct TensorRows {
  std::string tensor;
  int first_row = 0;  // within each expert
};

struct MatrixSource {
  kernels::MatrixSpec spec;
  std::vector<TensorRows> parts;     // one for each of spec.parts
  std::optional<MatrixId> borrowed;  // in a drafter: it is this matrix of the target, and is not loaded again
  std::optional<float> diagonal;     // no tensor holds it: it is this multiple of the identity, in F32
};

struct VectorPiece {
  std::string tensor;
  int offset = 0;  // where its values go
  int stride = 1;  // from one to the next
};

// FP32 values on the device: `fill`, overwritten by the pieces, then passed through `transform` if there is one.
struct VectorSource {
  int num_values = 0;
  std::vector<VectorPiece> pieces;
  float fill = 0;
  std::function<void(std::span<float>)> transform;
};

struct Linear {
  MatrixId matrix{};
  std::optional<VectorId> bias;
};

struct RopeDescription {
  int num_pairs = 0;
  bool adjacent_pairs = false;
  VectorId frequencies{};
  float magnitude = 1;
};

struct AttentionBlock {
  kernels::AttentionShape shape;
  Linear input;                       // q | k | v, or q alone
  std::optional<Linear> keys_values;  // k | v, in a drafter, which mostly needs nothing else
  std::optional<VectorId> query_norm;
  std::optional<VectorId> key_norm;
  RopeDescription rope;
  Linear output;
  int cache_index = 0;  // its place within a KV page, or that of its ring within a slot
  float head_norm_epsilon = 0;
  float score_scale = 0;
  int window = 0;  // these two as in kernels::AttentionOp
  bool sees_whole_run = false;
  std::optional<VectorId> sinks;  // and these four
  bool norms_values = false;
  bool reads_only = false;
  bool sees_only_earlier = false;
  int cache_layer = 0;  // the layer that writes the cache: this one, unless it only reads

  [[nodiscard]] bool has_ring() const { return shape.ring_window > 0; }
};

struct DeltaNetBlock {
  kernels::DeltaNetShape shape;
  Linear input;  // qkv | z | alpha | beta
  VectorId conv_weight{};
  VectorId decay_rate{};
  VectorId decay_bias{};
  VectorId norm{};
  Linear output;
  int cache_index = 0;  // its place within a slot of recurrent state
};

struct DenseBlock {
  Linear gate_up;
  Linear down;
};

// Gemma's experts have a dense block beside them. Together they give
// N(dense(N(x; feed_forward_norm)); dense_output_norm) + N(experts(N(x; experts_input_norm)); experts_output_norm).
struct DenseBranch {
  DenseBlock dense;
  VectorId dense_output_norm{};
  VectorId router_norm{};  // the router reads N(x; router_norm)
  VectorId experts_input_norm{};
  VectorId experts_output_norm{};
};

struct ExpertsBlock {
  kernels::ExpertsShape shape;
  MatrixId router{};  // router | the shared expert's gate
  MatrixId gate_up{};
  MatrixId down{};
  std::optional<MatrixId> shared_gate_up;
  std::optional<MatrixId> shared_down;
  std::optional<VectorId> router_bias;  // these four as in kernels::ExpertsOp
  std::optional<VectorId> gate_up_bias;
  std::optional<VectorId> down_bias;
  std::optional<VectorId> expert_scales;
  std::optional<DenseBranch> branch;
};

// Each layer gets a slice of one more row for each token, made as kernels::LayerInputsOp says.
struct LayerInputs {
  MatrixId table{};
  Linear projection;  // of the embedded token
  VectorId norm{};
  int slice_width = 0;
};

// x += N(output(GELU(gate(x)) * the layer's slice); output_norm).
struct LayerInputBlock {
  Linear gate;
  Linear output;
  VectorId output_norm{};
};

// x += N(mixer(N(x; mixer_norm)); mixer_output_norm), and likewise for the feed-forward block. The layer's input
// follows, and last x *= scale. What is absent is left out.
struct LayerDescription {
  VectorId mixer_norm{};
  std::variant<AttentionBlock, DeltaNetBlock> mixer;
  VectorId feed_forward_norm{};
  std::variant<DenseBlock, ExpertsBlock> feed_forward;
  std::optional<VectorId> mixer_output_norm;
  std::optional<VectorId> feed_forward_output_norm;
  std::optional<LayerInputBlock> layer_input;
  std::optional<VectorId> scale;
};

// What an encoder has besides; engine/encoder/bert.h says how its layers differ.
struct EncoderDescription {
  VectorId positions{};  // these three as in kernels::LayerNormOp
  std::optional<VectorId> types;
  int num_types = 0;
  kernels::Activation activation{};  // of its dense blocks, which have no gate
};

// scores = output(tanh(dense(a hidden row))). Each layer is its rows and then its biases, or has no values.
struct RankHeadDescription {
  VectorSource dense;
  VectorSource output;
  bool ends_with_softmax = false;

  [[nodiscard]] size_t num_bytes() const {
    return sizeof(float) * dense.num_values + sizeof(float) * output.num_values;
  }
};

class AdapterSet;

struct ModelDescription {
  std::string architecture;
  int width = 0;
  int vocab_size = 0;
  int trained_context_tokens = 0;
  float epsilon = 0;
  std::vector<TokenId> suppressed_tokens;  // never sampled

  MatrixId embedding{};
  float embedding_gain = 1;
  std::optional<LayerInputs> layer_inputs;
  std::vector<LayerDescription> layers;
  VectorId output_norm{};
  Linear head;          // a tied head's matrix is the embedding
  float logit_cap = 0;  // as in Backend::cap_logits; 0 for none

  // All blocks of one kind have one shape.
  std::optional<kernels::AttentionShape> attention;
  std::optional<kernels::DeltaNetShape> delta_net;
  std::optional<kernels::ExpertsShape> experts;
  std::optional<kernels::AttentionShape> ring_attention;  // never beside delta_net
  int num_attention_layers = 0;                           // that have a cache of their own, as the next
  int num_ring_layers = 0;
  int num_delta_net_layers = 0;

  std::optional<EncoderDescription> encoder;
  config::Pooling pooling = config::Pooling::kNone;
  std::optional<RankHeadDescription> rank_head;  // with kRank

  std::vector<MatrixSource> matrices;
  std::vector<VectorSource> vectors;
  std::shared_ptr<const AdapterSet> adapters;  // or null

  [[nodiscard]] const kernels::MatrixSpec& spec(MatrixId id) const { return matrices[static_cast<size_t>(id)].spec; }
};

inline int64_t count_values(const TensorInfo& tensor) {
  int64_t num_values = 1;
  for (const int64_t dim : tensor.dims) num_values *= dim;
  return num_values;
}

// Reads no weights. Throws ModelError, naming the key or tensor, for a header that is inconsistent or that holds
// anything which would change the result and is not implemented.
ModelDescription describe_model(const ModelFile& file, const config::ModelSettings& settings = {});

}  // namespace outrider::engine
