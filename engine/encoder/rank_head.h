// How a model's hidden rows are pooled, and the small head that makes scores of one.
#pragma once

#include <span>
#include <string>
#include <vector>

#include "engine/memory/ledger.h"
#include "engine/models/header_reader.h"

namespace outrider::engine {

// Sets the model's pooling, from the settings or else the file, and its rank head if that pooling needs it.
void describe_pooling(const ModelFile& file, HeaderReader& header);

// The text of a pair, with {query} and {document} in it; empty unless the model ranks. Throws ModelError.
std::string read_rerank_template(const Metadata& metadata, const ModelDescription& model, const Tokenizer& tokenizer);

// It runs on the host: it sees one row of each request, and is far smaller than a layer.
class RankHead {
 public:
  RankHead(const ModelFile& file, const RankHeadDescription& description, Ledger& ledger);

  [[nodiscard]] std::vector<float> scores(std::vector<float> row) const;

 private:
  Charge charge_;
  std::vector<float> dense_;  // as in the description
  std::vector<float> output_;
  bool ends_with_softmax_;
};

}  // namespace outrider::engine
