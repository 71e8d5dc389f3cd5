#include "engine/sampling/token_filter.h"

#include <algorithm>
#include <bit>
#include <cmath>
#include <exception>
#include <utility>

#include "engine/concat.h"

namespace outrider::engine {
namespace {

constexpr int kSteeringRatio = 16;  // a mask steers if it allows no more than one token in so many

bool allows_more_than(std::span<const uint32_t> mask, ptrdiff_t num_tokens) {
  for (const uint32_t word : mask) {
    if (word != 0 && (num_tokens -= std::popcount(word)) < 0) return true;
  }
  return false;
}

// The constraint wins where bans would leave nothing, as when the end token is ignored and the text is complete.
void lift_hopeless_bans(kernels::SampleRequest& request) {
  const auto is_needed_ban = [&](const kernels::TokenAdjustment& adjustment) {
    return adjustment.bias == -INFINITY && kernels::is_allowed(request.allowed.data(), adjustment.token);
  };
  const ptrdiff_t num_bans = std::ranges::count_if(request.adjustments, is_needed_ban);
  if (num_bans > 0 && !allows_more_than(request.allowed, num_bans)) std::erase_if(request.adjustments, is_needed_ban);
}

}  // namespace

TokenFilter::TokenFilter(std::shared_ptr<const ConstraintSource> source, std::vector<TokenId> end_tokens,
                         int vocab_size)
    : source_(std::move(source)),
      constraint_(source_->start()),
      end_tokens_(std::move(end_tokens)),
      vocab_size_(vocab_size) {}

bool TokenFilter::is_end_token(TokenId token) const { return std::ranges::count(end_tokens_, token) > 0; }

void TokenFilter::attempt(const std::function<void()>& work) {
  if (has_ended_ || error_) return;
  try {
    work();
  } catch (const std::exception& failure) {
    error_ = concat("the reply's grammar failed: ", failure.what());
  }
}

void TokenFilter::advance(TokenId token) {
  has_ended_ = has_ended_ || is_end_token(token);
  has_steered_ = (steered_rows_ & 1U) != 0;
  steered_rows_ >>= 1U;
  attempt([&] {
    if (!constraint_->accept(token)) error_ = concat("token ", token, " was sampled against the reply's grammar");
  });
}

// The rows after a draft that may not come, or that ends the reply, are never used and need no mask.
void TokenFilter::restrict(std::span<kernels::SampleRequest> requests, std::span<const TokenId> drafts) {
  steered_rows_ = 0;
  attempt([&] {
    restrict_row(requests, 0);
    int num_accepted = 0;
    for (const TokenId draft : drafts) {
      if (draft < 0 || draft >= vocab_size_ || is_end_token(draft) || !constraint_->accept(draft)) break;
      restrict_row(requests, ++num_accepted);
    }
    if (num_accepted > 0) constraint_->roll_back(num_accepted);
  });
}

void TokenFilter::restrict_row(std::span<kernels::SampleRequest> requests, int row) {
  std::vector<uint32_t> mask(kernels::mask_words(vocab_size_));
  if (!constraint_->fill_mask(mask)) return;
  if (vocab_size_ % 32 != 0) mask.back() &= (1U << (static_cast<uint32_t>(vocab_size_) % 32)) - 1;
  if (!allows_more_than(mask, vocab_size_ / kSteeringRatio)) steered_rows_ |= 1U << static_cast<uint32_t>(row);
  requests[row].allowed = std::move(mask);
  lift_hopeless_bans(requests[row]);
}

}  // namespace outrider::engine
