// A drafter and a policy for the scheduler rig's stand-in model.
#pragma once

#include <cstdint>
#include <memory>
#include <random>
#include <vector>

#include "engine/cache/item_pool.h"
#include "engine/draft_policy.h"
#include "engine/drafter.h"
#include "tests/engine/fake_gpu.h"

namespace outrider::testing {

// The stand-in model: its state is a hash of every token so far, and its logits follow from that.
uint64_t extend_hash(uint64_t hash, TokenId token);
void write_logits(uint64_t hash, float* logits);
// Where the stand-in keeps the token of one of a run's positions.
TokenId& cached_token(const engine::Caches& caches, const kernels::StepLayout& layout, const kernels::Run& run,
                      int position);

struct FakeDraftSettings {
  int max_drafts = 0;  // 0 for no drafter
  bool is_on_device = true;
  int wrong_one_in = 0;     // how often it has the wrong logits; 0 for never
  bool is_erratic = false;  // the policy's lengths are random, with spells of none, rather than the longest
  config::DraftSettings flags;
  std::vector<engine::Round>* rounds = nullptr;  // if set, gets what the policy observes
};

// It knows the model's logits but not the penalties. On the device it reads the sequence from its pages, scribbles on
// the positions that it drafts, and draws with Backend::draft.
class FakeDrafter final : public engine::Drafter {
 public:
  FakeDrafter(const FakeDraftSettings& settings, FakeGpu& backend, const engine::Caches& caches);

  [[nodiscard]] const engine::DrafterInfo& info() const override { return info_; }
  [[nodiscard]] int num_positions(int max_num_drafts) const override { return max_num_drafts + 1; }
  std::vector<std::vector<TokenId>> propose(std::span<const engine::DraftRequest> requests) override;

 private:
  [[nodiscard]] std::vector<TokenId> guess(const engine::DraftRequest& request) const;
  void queue_pass(std::span<const engine::DraftRequest> requests, int index);
  void write_guess(uint64_t hash, float* logits) const;

  engine::DrafterInfo info_;
  int wrong_one_in_;
  FakeGpu& backend_;
  const engine::Caches& caches_;
  std::vector<std::byte> head_storage_;
  std::unique_ptr<kernels::Matrix> head_;  // the identity
  std::vector<float> hidden_;
  std::vector<float> logits_;
};

class FakePolicy final : public engine::DraftPolicy {
 public:
  explicit FakePolicy(const FakeDraftSettings& settings) : settings_(settings) {}

  void choose(engine::Round& round) const override;
  [[nodiscard]] bool wants_confidences(const engine::Round& round) const override;
  void trim(engine::Round& round) const override;
  void observe(const engine::Round& round, double /*seconds*/) override {
    if (settings_.rounds != nullptr) settings_.rounds->push_back(round);
  }

 private:
  [[nodiscard]] int allowed(int length) const { return length < settings_.flags.n_min ? 0 : length; }
  [[nodiscard]] int up_to(int most) const { return std::uniform_int_distribution(0, most)(random_); }

  FakeDraftSettings settings_;
  mutable std::mt19937 random_;
  mutable bool is_resting_ = false;
};

}  // namespace outrider::testing
