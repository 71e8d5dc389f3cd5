// Makes embeddings of the rows that a pass leaves after the output norm.
#pragma once

#include <cstddef>
#include <span>
#include <vector>

#include "config/model_settings.h"
#include "kernels/backend.h"

namespace outrider::engine {

class RankHead;

// Used by the engine's thread alone. A step with nothing to pool never comes here, and so never waits for its rows.
class Pooler {
 public:
  // `rows` is [rows][width] on the backend, and `head` may be null. All must outlive it.
  Pooler(kernels::Backend& backend, kernels::Activations rows, int width, bool is_encoder, const RankHead* head)
      : backend_(backend), rows_(rows), width_(width), is_encoder_(is_encoder), head_(head) {}

  [[nodiscard]] bool is_encoder() const { return is_encoder_; }
  [[nodiscard]] bool can_rank() const { return head_ != nullptr; }
  // Whether only a text's last row counts, and the rows before it may come from the prefix cache.
  [[nodiscard]] bool can_reuse_prefix(config::Pooling pooling) const;

  // After the step's pass is queued, and before any `add`.
  void begin_step(int num_rows);
  // Takes a run of a text of `num_tokens` into its embedding, which is whole after the last run. A run at position 0
  // starts it afresh. It waits for the pass.
  void add(config::Pooling pooling, int num_tokens, const kernels::Run& run, int first_row,
           std::vector<float>& embedding);

 private:
  // Valid until the next call.
  [[nodiscard]] const std::vector<float>& read_row(int row);

  kernels::Backend& backend_;
  kernels::Activations rows_;
  int width_;
  bool is_encoder_;
  const RankHead* head_;
  int num_step_rows_ = 0;
  std::vector<std::byte> window_;  // the step's rows from window_row_ on, as far as they have been downloaded
  int window_row_ = 0;
  std::vector<float> values_;
};

}  // namespace outrider::engine
