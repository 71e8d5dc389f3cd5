// Warm-up and serving with real drafters, on a device that defers and records as a GPU does.
#include "speculative/policy_setup.h"

#include "engine/scheduler/channel.h"
#include "tests/catch.h"
#include "tests/engine/scheduler_rig.h"
#include "tests/speculative/toy_drafts.h"

namespace outrider::testing {
namespace {

using namespace engine;

// Each client's tokens, and how many drafts were verified.
std::pair<std::vector<std::vector<TokenId>>, uint64_t> serve(const std::string& kind, config::EngineSettings settings) {
  if (kind == "ngram") settings.draft.types = {config::DraftType::kNgram};
  const ToyFile draft = kind == "none" || kind == "ngram" ? nullptr : toy_draft(kind);
  const std::shared_ptr<LoadedModel> model = load_toy(ToyModel("qwen35"), draft, settings, /*on_fake_gpu=*/true);
  Drafting drafting = speculative::prepare_drafting(*model, settings.draft);
  CHECK(model->caches.pages.num_used() + model->caches.slots.num_used() == 0);
  const std::unique_ptr<Engine> engine = start_engine(model, nullptr, std::move(drafting));

  Doorbell doorbell;
  std::vector<std::unique_ptr<Generation>> generations;
  for (int i = 0; i < 2 * model->info.max_sequences; ++i) {
    generations.push_back(
        engine->submit(plain_request(std::min(20 + i, settings.context_tokens - 1), 50), [&] { doorbell.ring(); }));
  }
  std::vector<std::vector<TokenId>> tokens(generations.size());
  for (size_t num_finished = 0; num_finished < generations.size();) {
    while (!doorbell.answer()) doorbell.wait();
    for (size_t i = 0; i < generations.size(); ++i) {
      const Output output = generations[i]->take();
      for (const TokenEvent& event : output.tokens) tokens[i].push_back(event.token);
      if (!output.finish) continue;
      CHECK(output.finish->detail.empty());
      ++num_finished;
    }
  }
  return {tokens, engine->stats().drafts.by_length.num_tokens()};
}

TEST_CASE("drafting changes no token, whatever the limits") {
  config::EngineSettings settings =
      GENERATE(config::EngineSettings{.context_tokens = 2}, config::EngineSettings{.context_tokens = 40},
               config::EngineSettings{.context_tokens = 200, .max_sequences = 3, .micro_batch_tokens = 3},
               config::EngineSettings{.context_tokens = 200, .max_sequences = 3, .micro_batch_tokens = 21},
               config::EngineSettings{.context_tokens = 2400, .max_sequences = 19});
  const auto expected = serve("none", settings).first;
  for (const std::string kind : {"mtp", "dspark", "dflash", "ngram"}) {
    for (const config::DraftPolicy policy : {config::DraftPolicy::kAdaptive, config::DraftPolicy::kFixed}) {
      CAPTURE(kind, policy, settings.context_tokens, settings.micro_batch_tokens);
      settings.draft.policy = policy;
      const auto [tokens, num_drafts] = serve(kind, settings);
      CHECK(tokens == expected);
      if (policy == config::DraftPolicy::kFixed && kind != "ngram" && settings.context_tokens > 2)
        CHECK(num_drafts > 0);
    }
  }
}

}  // namespace
}  // namespace outrider::testing
