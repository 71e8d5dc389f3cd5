#include "engine/encoder/pooler.h"

#include <algorithm>

#include "engine/encoder/rank_head.h"
#include "kernels/reference/dequantize.h"
#include "kernels/reference/math.h"

namespace outrider::engine {
namespace {

// One download serves many short texts, and is small enough for the plan's allowance for requests.
constexpr size_t kPoolingWindowBytes = size_t{1} << 20U;

}  // namespace

bool Pooler::can_reuse_prefix(config::Pooling pooling) const {
  return !is_encoder_ && (pooling == config::Pooling::kLast || pooling == config::Pooling::kRank);
}

void Pooler::begin_step(int num_rows) {
  num_step_rows_ = num_rows;
  window_.clear();
}

void Pooler::add(config::Pooling pooling, int num_tokens, const kernels::Run& run, int first_row,
                 std::vector<float>& embedding) {
  using enum config::Pooling;
  if (run.first_position == 0) embedding.assign(pooling == kMean ? width_ : 0, 0);
  if (pooling == kNone) embedding.reserve(static_cast<size_t>(num_tokens) * width_);
  if (pooling == kNone || pooling == kMean) {
    for (int row = first_row; row < first_row + run.num_rows; ++row) {
      const std::vector<float>& values = read_row(row);
      if (pooling == kNone) {
        embedding.insert(embedding.end(), values.begin(), values.end());
      } else {
        kernels::reference::add_scaled(embedding.data(), 1 / static_cast<float>(num_tokens), values.data(), width_);
      }
    }
    return;
  }
  // In a decoder, only the last row has seen the whole of a pair.
  const bool takes_first = pooling == kFirst || (pooling == kRank && is_encoder_);
  const int index = (takes_first ? 0 : num_tokens - 1) - run.first_position;
  if (index < 0 || index >= run.num_rows) return;
  embedding = read_row(first_row + index);
  if (pooling == kRank) embedding = head_->scores(std::move(embedding));
}

const std::vector<float>& Pooler::read_row(int row) {
  const DType type = backend_.activation_type();
  const size_t row_bytes = dtype_bytes(type, width_);
  if (row < window_row_ || (row - window_row_) * row_bytes >= window_.size()) {
    window_row_ = row;
    window_.resize(std::clamp<size_t>(kPoolingWindowBytes / row_bytes, 1, num_step_rows_ - row) * row_bytes);
    backend_.download(window_, static_cast<const std::byte*>(rows_.data) + row * row_bytes);
  }
  values_.resize(width_);
  kernels::dequantize(type, &window_[(row - window_row_) * row_bytes], values_);
  return values_;
}

}  // namespace outrider::engine
