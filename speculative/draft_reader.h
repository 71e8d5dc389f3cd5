// The steps that describing any kind of draft takes.
#pragma once

#include <string>
#include <string_view>

#include "engine/models/header_reader.h"
#include "speculative/draft_description.h"

namespace outrider::speculative {

class DraftReader {
 public:
  // Checks the vocabulary and the value of `width_key` against the target's, and reads d2t. The first three must
  // outlive the reader.
  DraftReader(const engine::ModelFile& file, const TargetHeader& target, DraftDescription& draft,
              const std::string& width_key = "embedding_length");

  [[nodiscard]] engine::HeaderReader& header() { return header_; }
  [[nodiscard]] int num_head_outputs() const;

  engine::MatrixId borrow(engine::MatrixId target_matrix);
  // Each table is named without ".weight". The target's stands in for one that is absent or the same byte for byte.
  void read_tables(const std::string& embedding, const std::string& head);
  // Splits the queries from the keys and values, and places the layer's cache after the target's.
  engine::AttentionBlock& add_layer(engine::LayerDescription layer);
  // Any such tensor is a feature whose loss would spoil the drafts without a sign.
  void refuse_unused_tensors(std::string_view prefix) const;

 private:
  void check_tokens() const;
  void read_token_ids();
  engine::MatrixId read_table(const std::string& name, int num_rows, engine::MatrixId target_table);

  const engine::ModelFile& file_;
  const TargetHeader& target_;
  DraftDescription& draft_;
  engine::HeaderReader header_;
};

}  // namespace outrider::speculative
