#include "kernels/tools/logit_rows.h"

#include <algorithm>
#include <cmath>
#include <cstring>

namespace outrider::kernels {
namespace {

constexpr float kSavedRangeNats = 16;
constexpr float kLargestSavedCode = 65535;

struct SavedHead {
  float step = 0;
  float floor = 0;
};

uint16_t saved_code(const std::byte* saved, size_t token) {
  uint16_t code = 0;
  std::memcpy(&code, saved + sizeof(SavedHead) + token * sizeof code, sizeof code);
  return code;
}

}  // namespace

LogitRow::LogitRow(std::span<const float> logits)
    : logits_(logits), top_(std::ranges::max_element(logits) - logits.begin()) {
  double total = 0;
  for (const float logit : logits) total += std::isfinite(logit) ? std::exp(logit - logits[top_]) : NAN;
  log_total_ = logits[top_] + std::log(total);
}

bool LogitRow::is_finite() const { return std::isfinite(log_total_); }

RowScore LogitRow::compare(TokenId next, const std::byte* saved_base) const {
  SavedHead head;
  std::memcpy(&head, saved_base, sizeof head);
  const auto base_logprob = [&](size_t token) {
    return head.floor + double{head.step} * saved_code(saved_base, token);
  };

  RowScore result = score(next);
  result.base_loss = -base_logprob(next);
  size_t base_top = 0;
  for (size_t token = 0; token < logits_.size(); ++token) {
    if (saved_code(saved_base, token) > saved_code(saved_base, base_top)) base_top = token;
    const double logprob = base_logprob(token);
    // Below this, the saved value may be only the floor.
    if (logprob > -kSavedRangeNats) result.divergence += std::exp(logprob) * (logprob - (logits_[token] - log_total_));
  }
  result.has_same_top = base_top == top_;
  return result;
}

void LogitRow::save(std::byte* saved) const {
  const float lowest = std::max(std::ranges::min(logits_), logits_[top_] - kSavedRangeNats);
  const SavedHead head{(logits_[top_] - lowest) / kLargestSavedCode, static_cast<float>(lowest - log_total_)};
  std::fill_n(saved, saved_row_bytes(static_cast<int>(logits_.size())), std::byte{0});
  std::memcpy(saved, &head, sizeof head);
  if (head.step == 0) return;
  for (size_t token = 0; token < logits_.size(); ++token) {
    if (logits_[token] <= lowest) continue;
    const auto code =
        static_cast<uint16_t>(std::lrint(std::min((logits_[token] - lowest) / head.step, kLargestSavedCode)));
    std::memcpy(saved + sizeof head + token * sizeof code, &code, sizeof code);
  }
}

}  // namespace outrider::kernels
