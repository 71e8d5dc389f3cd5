#include "engine/sampling/sampler.h"

#include <algorithm>
#include <limits>
#include <random>
#include <utility>

namespace outrider::engine {
namespace {

constexpr float kBan = -std::numeric_limits<float>::infinity();
// Outweighs any logit, yet keeps sums of biases finite.
constexpr float kMaxBias = 1e30F;

uint64_t random_seed() {
  std::random_device device;
  return (uint64_t{device()} << 32U) | device();
}

size_t penalty_window(const SamplingParams& params) {
  if (params.repeat_penalty == 1 && params.frequency_penalty == 0 && params.presence_penalty == 0) return 0;
  return params.penalty_window_tokens < 0 ? std::numeric_limits<size_t>::max()
                                          : static_cast<size_t>(params.penalty_window_tokens);
}

}  // namespace

Sampler::Sampler(const Request& request, std::span<const TokenId> banned_tokens)
    : settings_{.temperature = request.sampling.temperature,
                .top_k = std::max(request.sampling.top_k, 0),
                .top_p = request.sampling.top_p,
                .min_p = request.sampling.min_p,
                .repeat_penalty = request.sampling.repeat_penalty,
                .frequency_penalty = request.sampling.frequency_penalty,
                .presence_penalty = request.sampling.presence_penalty,
                .seed = request.sampling.seed ? *request.sampling.seed : random_seed(),
                .num_top_logprobs = request.num_top_logprobs},
      num_prompt_tokens_(request.prompt.size()),
      window_tokens_(penalty_window(request.sampling)) {
  for (const auto& [token, bias] : request.sampling.logit_bias) {
    float& total = adjustment(token).bias;
    total = total == kBan || bias == kBan ? kBan : std::clamp(total + bias, -kMaxBias, kMaxBias);
  }
  for (const TokenId token : banned_tokens) adjustment(token).bias = kBan;
  // Counting a long prompt here keeps it off the engine's thread.
  move_window(request.prompt, request.prompt.size());
}

int Sampler::num_banned_tokens() const {
  return static_cast<int>(std::ranges::count(adjustments_, kBan, &kernels::TokenAdjustment::bias));
}

kernels::SampleRequest Sampler::next(std::span<const TokenId> tokens, bool has_unseen_token, int slot) {
  const size_t position = tokens.size() + (has_unseen_token ? 1 : 0);
  move_window(tokens, position);
  kernels::SampleRequest request{settings(position, slot), adjustments_};
  request.settings.count_last_sampled = has_unseen_token && window_tokens_ > 0;
  return request;
}

kernels::SampleSettings Sampler::settings(size_t position, int slot) const {
  kernels::SampleSettings result = settings_;
  result.draw = static_cast<uint32_t>(position + num_discarded_tokens_ - num_prompt_tokens_);
  result.slot = slot;
  return result;
}

kernels::SampleRequest Sampler::scoring(TokenId token, int slot) const {
  return {{.slot = slot, .num_top_logprobs = std::max(settings_.num_top_logprobs, 0), .scored_token = token}};
}

// Each row's window is the row before's, moved on by one token.
void Sampler::add_verification(std::span<const TokenId> tokens, std::span<const TokenId> drafts,
                               std::vector<kernels::SampleRequest>& requests) const {
  for (size_t index = 1; index <= drafts.size(); ++index) {
    kernels::SampleRequest request = requests.back();
    ++request.settings.draw;
    request.settings.draft_index = static_cast<int32_t>(index);
    if (window_tokens_ > 0) {
      const bool is_on_device = drafts.front() < 0;
      if (is_on_device) {
        request.settings.num_counted_drafts = static_cast<int32_t>(std::min(index, window_tokens_));
      } else {
        add_count(request.adjustments, drafts[index - 1], 1);
      }
      if (const size_t position = tokens.size() + index; position > window_tokens_) {
        const size_t leaving = position - window_tokens_ - 1;
        if (leaving < tokens.size()) {
          add_count(request.adjustments, tokens[leaving], -1);
        } else if (!is_on_device) {
          add_count(request.adjustments, drafts[leaving - tokens.size()], -1);
        }
      }
    }
    requests.push_back(std::move(request));
  }
}

void Sampler::note_discard(std::span<const TokenId> tokens, int count) {
  for (size_t i = window_begin_; i < window_end_; ++i) uncount(tokens[i]);
  window_begin_ = window_end_ = 0;
  num_discarded_tokens_ += count;
}

// `copy` is adjustments_, followed by the few tokens that only drafts brought in.
void Sampler::add_count(std::vector<kernels::TokenAdjustment>& copy, TokenId token, int count) const {
  const auto known = adjustment_index_.find(token);
  const auto found = known != adjustment_index_.end()
                         ? copy.begin() + static_cast<ptrdiff_t>(known->second)
                         : std::ranges::find(copy.begin() + std::ssize(adjustments_), copy.end(), token,
                                             &kernels::TokenAdjustment::token);
  (found != copy.end() ? *found : copy.emplace_back(kernels::TokenAdjustment{.token = token})).count += count;
}

kernels::TokenAdjustment& Sampler::adjustment(TokenId token) {
  const auto [entry, is_new] = adjustment_index_.try_emplace(token, adjustments_.size());
  if (is_new) adjustments_.push_back({.token = token});
  return adjustments_[entry->second];
}

void Sampler::uncount(TokenId token) {
  const size_t index = adjustment_index_.at(token);
  if (--adjustments_[index].count > 0 || adjustments_[index].bias != 0) return;
  adjustments_[index] = adjustments_.back();
  adjustment_index_[adjustments_[index].token] = index;
  adjustment_index_.erase(token);
  adjustments_.pop_back();
}

// Counts those of the window's tokens, the ones just before `position`, that the host has seen.
void Sampler::move_window(std::span<const TokenId> tokens, size_t position) {
  if (window_tokens_ == 0) return;
  const size_t begin = position - std::min(position, window_tokens_);
  for (size_t i = window_begin_; i < std::min(begin, window_end_); ++i) uncount(tokens[i]);
  for (size_t i = std::max(begin, window_end_); i < tokens.size(); ++i) ++adjustment(tokens[i]).count;
  window_begin_ = begin;
  window_end_ = tokens.size();
}

}  // namespace outrider::engine
