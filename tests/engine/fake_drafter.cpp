#include "tests/engine/fake_drafter.h"

#include <algorithm>
#include <stdexcept>

#include "tests/engine/toy_model.h"

namespace outrider::testing {
namespace {

using namespace engine;
using kernels::kPageTokens;

constexpr int kWidth = kernels::padded_width(kToyVocabSize);

}  // namespace

uint64_t extend_hash(uint64_t hash, TokenId token) { return kernels::mix_bits(hash + token + 1); }

void write_logits(uint64_t hash, float* logits) {
  for (TokenId token = 0; token < kToyVocabSize; ++token)
    logits[token] = 3 * kernels::sampling_uniform(hash, 0, token) - 1;
}

TokenId& cached_token(const Caches& caches, const kernels::StepLayout& layout, const kernels::Run& run, int position) {
  const int page = layout.pages.at(run.first_page + position / kPageTokens);
  if (page >= caches.pages.capacity()) throw std::logic_error("pages are in the pool");
  return kernels::pool_item<TokenId>(caches.pages.view(0), page)[position % kPageTokens];
}

FakeDrafter::FakeDrafter(const FakeDraftSettings& settings, FakeGpu& backend, const Caches& caches)
    : info_{"fake", settings.max_drafts, settings.is_on_device},
      wrong_one_in_(settings.wrong_one_in),
      backend_(backend),
      caches_(caches),
      hidden_(static_cast<size_t>(caches.slots.capacity()) * kWidth),
      logits_(hidden_.size()) {
  std::vector<float> identity(size_t{kToyVocabSize} * kWidth);
  for (int i = 0; i < kToyVocabSize; ++i) identity[i * kWidth + i] = 1;
  const kernels::MatrixSpec spec{.parts = {{DType::kF32, kToyVocabSize}}, .num_inputs = kWidth};
  head_storage_.resize(backend.matrix_bytes(spec));
  const kernels::HostRows rows{reinterpret_cast<const std::byte*>(identity.data()), kWidth * sizeof(float)};
  head_ = backend.load_matrix(spec, {&rows, 1}, head_storage_.data());
}

std::vector<std::vector<TokenId>> FakeDrafter::propose(std::span<const DraftRequest> requests) {
  std::vector<std::vector<TokenId>> drafts;
  for (const DraftRequest& request : requests) drafts.push_back(guess(request));
  for (int index = 1; info_.is_on_device && index <= info_.max_drafts; ++index) queue_pass(requests, index);
  return drafts;
}

// On the host it is greedy, and now and then runs out of ideas.
std::vector<TokenId> FakeDrafter::guess(const DraftRequest& request) const {
  std::vector<TokenId> drafts;
  if (info_.is_on_device) {
    for (int index = 1; index <= request.num_drafts; ++index) drafts.push_back(kernels::draft_token(index));
    return drafts;
  }
  uint64_t hash = 0;
  for (const TokenId token : request.tokens) hash = extend_hash(hash, token);
  std::vector<float> logits(kToyVocabSize);
  while (std::ssize(drafts) < request.num_drafts && (wrong_one_in_ == 0 || hash % 11 != 0)) {
    write_guess(hash, logits.data());
    drafts.push_back(static_cast<TokenId>(std::ranges::max_element(logits) - logits.begin()));
    hash = extend_hash(hash, drafts.back());
  }
  return drafts;
}

void FakeDrafter::queue_pass(std::span<const DraftRequest> requests, int index) {
  kernels::StepLayout pass{.is_drafting = true};
  for (const DraftRequest& request : requests) {
    if (request.num_drafts < index) continue;
    pass.runs.push_back({1, request.position + index - 1, request.slot, static_cast<int>(pass.pages.size())});
    pass.tokens.push_back(index == 1 ? request.anchor : kernels::draft_token(index - 1));
    const int num_pages = pages_for(request.position + index);
    if (num_pages > std::ssize(request.pages)) throw std::logic_error("a draft has pages");
    pass.pages.insert(pass.pages.end(), request.pages.begin(), request.pages.begin() + num_pages);
    pass.draft_sampling.push_back(request.sampling.value_or(kernels::SampleSettings{}));
  }
  if (pass.runs.empty()) return;
  backend_.set_step(pass);
  backend_.queue([this](const kernels::StepLayout& layout) {
    for (size_t row = 0; row < layout.runs.size(); ++row) {
      const kernels::Run& run = layout.runs[row];
      cached_token(caches_, layout, run, run.first_position) = layout.tokens[row];
      uint64_t hash = 0;
      for (int at = 0; at <= run.first_position; ++at) hash = extend_hash(hash, cached_token(caches_, layout, run, at));
      write_guess(hash, &hidden_[row * kWidth]);
    }
  });
  backend_.draft({.head = head_.get(), .hidden = {hidden_.data()}, .first_index = index, .logits = logits_.data()});
}

void FakeDrafter::write_guess(uint64_t hash, float* logits) const {
  write_logits(wrong_one_in_ > 0 && hash % wrong_one_in_ == 0 ? ~hash : hash, logits);
}

void FakePolicy::choose(Round& round) const {
  if (settings_.is_erratic && up_to(9) == 0) is_resting_ = !is_resting_;
  int num_rows = is_resting_ ? 0 : round.num_spare_rows;
  for (RoundEntry& entry : round.entries) {
    const int most = std::min(entry.max_length, num_rows);
    entry.length = allowed(settings_.is_erratic ? up_to(most) : most);
    num_rows -= entry.length;
  }
}

bool FakePolicy::wants_confidences(const Round& /*round*/) const { return settings_.is_erratic && up_to(4) == 0; }

void FakePolicy::trim(Round& round) const {
  for (RoundEntry& entry : round.entries)
    entry.length = settings_.is_erratic ? allowed(up_to(entry.length)) : entry.length;
}

}  // namespace outrider::testing
