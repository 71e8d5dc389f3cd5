// The step loop over a stand-in for a model, whose logits are a hash of every token so far.
#pragma once

#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "engine/scheduler/step_loop.h"
#include "tests/engine/fake_drafter.h"

namespace outrider::testing {

struct RigSettings {
  bool is_asynchronous = true;
  int context_tokens = 1024;
  int max_sequences = 4;
  engine::StepBudget budget{64, 1};
  FakeDraftSettings drafts;
};

// A request and what has been read of it.
struct Client {
  engine::Request request;
  std::unique_ptr<engine::Generation> generation;
  int num_wakes = 0;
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
  std::vector<std::unique_ptr<Client>> clients;

 private:
  float* forward();
  void compute(const kernels::StepLayout& layout);
  [[nodiscard]] uint64_t resume(const kernels::StepLayout& layout, const kernels::Run& run) const;

  std::vector<float> logits_;
};

// It runs to `max_new_tokens`, since the end token is banned.
engine::Request plain_request(int prompt_tokens, int max_new_tokens);

}  // namespace outrider::testing
