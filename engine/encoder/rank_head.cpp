#include "engine/encoder/rank_head.h"

#include <array>
#include <cmath>

#include "engine/concat.h"
#include "engine/formats/printable.h"
#include "engine/formats/tokenizer_keys.h"
#include "engine/models/weights.h"
#include "kernels/reference/math.h"

namespace outrider::engine {
namespace {

using config::Pooling;

constexpr int64_t kMaxRankLayerValues = int64_t{1} << 28U;
// By the value of pooling_type; the next one is for ranks.
constexpr std::array kStoredPoolings{Pooling::kNone, Pooling::kMean, Pooling::kFirst, Pooling::kLast};

VectorSource describe_rank_layer(const ModelFile& file, HeaderReader& header, const std::string& name, bool is_square) {
  const TensorInfo* weight = file.find_tensor(name + ".weight");
  if (weight == nullptr) return {};
  const int64_t width = header.model().width;
  const int64_t num_outputs = is_square ? width : weight->dims.size() > 1 ? weight->dims[1] : 1;
  header.take_tensor(weight->name, {width, num_outputs});
  if (num_outputs * width > kMaxRankLayerValues) throw ModelError("tensor " + weight->name + " is too large");
  VectorSource source{.num_values = static_cast<int>(num_outputs * (width + 1)), .pieces = {{weight->name}}};
  if (header.has_tensor(name + ".bias")) {
    source.pieces.push_back(
        {header.take_tensor(name + ".bias", {num_outputs}).name, static_cast<int>(num_outputs * width)});
  }
  return source;
}

// Converters mark no pooling in a cross-encoder. A mark that cannot be followed must not keep a model from generating.
Pooling own_pooling(const HeaderReader& header, bool has_head) {
  const int64_t stored = header.metadata().integer(header.full_key("pooling_type")).value_or(-1);
  if (stored >= 0 && stored < std::ssize(kStoredPoolings)) return kStoredPoolings.at(stored);
  return has_head ? Pooling::kRank : Pooling::kNone;
}

std::vector<float> apply_rank_layer(const std::vector<float>& layer, const std::vector<float>& input) {
  const size_t width = input.size();
  const size_t num_outputs = layer.size() / (width + 1);
  std::vector<float> output(num_outputs);
  for (size_t i = 0; i < num_outputs; ++i) {
    output[i] = kernels::reference::dot(&layer[i * width], input.data(), static_cast<int>(width)) +
                layer[num_outputs * width + i];
  }
  return output;
}

std::string control_spelling(const Tokenizer& tokenizer, std::optional<TokenId> token) {
  if (!token || !tokenizer.is_control(*token)) {
    throw ModelError("the tokenizer has no control tokens to put around a query and a document, so it cannot rank");
  }
  return std::string(tokenizer.piece(*token));
}

}  // namespace

void describe_pooling(const ModelFile& file, HeaderReader& header) {
  ModelDescription& model = header.model();
  RankHeadDescription head{.dense = describe_rank_layer(file, header, "cls", /*is_square=*/true),
                           .output = describe_rank_layer(file, header, "cls.output", /*is_square=*/false)};
  // Qwen3's rerankers keep the rows of "yes" and "no".
  head.ends_with_softmax = !model.encoder && head.output.num_values > model.width + 1;
  const bool has_head = head.num_bytes() > 0;
  model.pooling = header.settings().pooling.value_or(own_pooling(header, has_head));
  if (model.pooling != Pooling::kRank) return;
  if (!has_head) {
    throw ModelError("tensor cls.output.weight is missing, so the model cannot rank; use a reranker, or --embeddings");
  }
  const std::string activation = header.metadata().text(header.full_key("classifier.activation")).value_or("tanh");
  if (activation != "tanh") {
    header.refuse_key("classifier.activation", "is " + printable(activation) + ", but only tanh is supported");
  }
  model.rank_head = std::move(head);
}

std::string read_rerank_template(const Metadata& metadata, const ModelDescription& model, const Tokenizer& tokenizer) {
  if (!model.rank_head) return {};
  const std::string key = tokenizer_keys::kRerankTemplate;
  if (std::optional<std::string> stored = metadata.text(key)) {
    if (stored->find("{query}") == std::string::npos || stored->find("{document}") == std::string::npos) {
      throw ModelError("key " + key + " must hold {query} and {document}");
    }
    return std::move(*stored);
  }
  if (!model.encoder) throw ModelError("key " + key + " is missing, so the model cannot rank");
  // BERT has one separator between the texts, and RoBERTa has two.
  const std::string end = control_spelling(tokenizer, tokenizer.eos());
  const bool is_doubled =
      metadata.text(tokenizer_keys::kModel) != "bert" && metadata.boolean(tokenizer_keys::kAddSep).value_or(true);
  return concat(control_spelling(tokenizer, tokenizer.bos()), "{query}", end, is_doubled ? end : "", "{document}", end);
}

RankHead::RankHead(const ModelFile& file, const RankHeadDescription& description, Ledger& ledger)
    : charge_(ledger, "host", Purpose::kWeights, description.num_bytes()),
      dense_(read_vector(file, description.dense)),
      output_(read_vector(file, description.output)),
      ends_with_softmax_(description.ends_with_softmax) {}

std::vector<float> RankHead::scores(std::vector<float> row) const {
  if (!dense_.empty()) {
    row = apply_rank_layer(dense_, row);
    for (float& value : row) value = std::tanh(value);
  }
  if (!output_.empty()) row = apply_rank_layer(output_, row);
  if (ends_with_softmax_) kernels::reference::softmax(row);
  return row;
}

}  // namespace outrider::engine
