// The step loop over a stand-in for a model, whose logits are a hash of every token so far.
#pragma once

#include <array>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "engine/scheduler/step_loop.h"
#include "tests/engine/fake_drafter.h"

namespace outrider::testing {

// Throws std::logic_error with the rule.
void expect(bool holds, const char* rule);

struct RigSettings {
  bool is_asynchronous = true;
  int context_tokens = 1024;
  int max_sequences = 4;
  engine::StepBudget budget{64, 1};
  FakeDraftSettings drafts;
  bool is_recurrent = true;  // and so it has no prefix cache unless it has snapshots
  int num_snapshots = 0;
  size_t item_bytes = 256;  // of a page and of a slot
  int max_queued = 1000;
};

// A request and what has been read of it.
struct Client {
  engine::Request request;
  std::unique_ptr<engine::Generation> generation;
  int num_wakes = 0;
  std::vector<engine::TokenEvent> scores;
  std::vector<TokenId> tokens;
  std::string text;
  std::optional<engine::Finish> finish;

  // Returns whether there was anything.
  bool read();
};

// The stand-in keeps the tokens in the real KV pages and their hash in the real state slots. A step throws if the two
// disagree, or if it is malformed.
class SchedulerRig {
 public:
  explicit SchedulerRig(const RigSettings& settings);

  Client& submit(engine::Request request);
  // Reads every client but `deaf` after each step, until there are no more steps.
  void run_until_idle(const Client* deaf = nullptr);
  // What the request gives when run alone, worked out without the engine.
  [[nodiscard]] std::vector<TokenId> expected_tokens(const engine::Request& request) const;

  const RigSettings settings;
  const engine::Tokenizer tokenizer;
  FakeGpu backend;
  engine::Ledger ledger;
  engine::Caches caches;
  engine::Stepper stepper;
  std::unique_ptr<FakeDrafter> drafter;  // or null
  engine::StepLoop loop;
  std::vector<kernels::StepLayout> steps;  // those that have run
  int num_queued_passes = 0;
  std::vector<std::unique_ptr<Client>> clients;

 private:
  // Like a recurrent state, the hash cannot be cut back.
  struct SlotState {
    uint64_t hash = 0;
    int num_logged = 0;
    std::array<TokenId, kernels::kMaxDrafts> logged{};
  };

  float* forward();
  void compute(const kernels::StepLayout& layout);
  void check_pages(const kernels::StepLayout& layout) const;
  [[nodiscard]] uint64_t resume(const kernels::StepLayout& layout, const kernels::Run& run);
  [[nodiscard]] SlotState& slot_state(int slot);

  std::vector<float> logits_;
  SlotState no_state_;
};

// It runs to `max_new_tokens`, since the end token is banned.
engine::Request plain_request(int prompt_tokens, int max_new_tokens);

}  // namespace outrider::testing
