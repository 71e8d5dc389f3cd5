#include "tests/engine/scheduler_cases.h"

#include <algorithm>
#include <cmath>

#include "tests/engine/toy_model.h"

namespace outrider::testing {

using namespace engine;

Request random_request(Dice& dice, int context_tokens) {
  Request request = plain_request(dice.between(1, dice.one_in(4) ? context_tokens - 1 : 70), -1);
  for (TokenId& token : request.prompt) token = dice.between(0, kToyVocabSize - 1);
  if (dice.one_in(2)) request.max_new_tokens = dice.between(0, dice.one_in(2) ? 3 : 150);
  request.ignore_end_tokens = !dice.one_in(3);
  if (dice.one_in(4)) request.stop_strings = {"ab", "zz"};
  SamplingParams& sampling = request.sampling;
  sampling.seed = dice.between(0, 1000);
  if (dice.one_in(3)) sampling.temperature = 0;
  if (dice.one_in(3)) sampling.repeat_penalty = 1.5F;
  if (dice.one_in(3)) sampling.frequency_penalty = 0.25F;
  if (dice.one_in(3)) sampling.presence_penalty = 0.5F;
  sampling.penalty_window_tokens = dice.between(-1, dice.one_in(2) ? 3 : 80);
  for (int i = dice.between(0, 4); i > 0; --i) {
    sampling.logit_bias.emplace_back(dice.between(0, 5), dice.one_in(3) ? -INFINITY : 0.5F);
  }
  return request;
}

RigSettings random_settings(Dice& dice, bool is_asynchronous) {
  const int max_sequences = dice.between(1, 6);
  return {is_asynchronous,
          dice.between(80, 600),
          max_sequences,
          {dice.between(max_sequences, 100), dice.one_in(2) ? 1 : 16}};
}

void add_random_drafting(Dice& dice, RigSettings& settings, bool is_on_device) {
  settings.budget.max_outputs = dice.between(settings.max_sequences, settings.budget.max_rows);
  FakeDraftSettings& drafts = settings.drafts;
  drafts = {dice.between(1, kernels::kMaxDrafts), is_on_device, dice.between(2, 20), /*is_erratic=*/!dice.one_in(4)};
  if (dice.one_in(4)) drafts.flags.n_min = dice.between(1, 3);
  if (dice.one_in(4)) drafts.flags.p_min = 0.1F;
  if (dice.one_in(4)) drafts.flags.sampling = config::DraftSampling::kGreedy;
}

void check_finished_as_if_alone(const SchedulerRig& rig, const Client& client) {
  expect(client.finish && client.finish->reason != FinishReason::kError, "the request finishes");
  expect(client.tokens == rig.expected_tokens(client.request), "it has the tokens that it would get alone");
  expect(client.finish->num_generated_tokens == std::ssize(client.tokens), "its tokens are counted");
  expect(client.finish->num_prompt_tokens == std::ssize(client.request.prompt), "its prompt is counted");
}

void check_every_client(const SchedulerRig& rig) {
  for (const auto& client : rig.clients) {
    if (client->generation) {
      check_finished_as_if_alone(rig, *client);
    } else {
      std::vector<TokenId> expected = rig.expected_tokens(client->request);
      expected.resize(std::min(expected.size(), client->tokens.size()));
      expect(client->tokens == expected, "a client that left had the right tokens");
    }
  }
}

std::vector<int> step_rows(const SchedulerRig& rig) {
  std::vector<int> rows;
  for (const kernels::StepLayout& step : rig.steps) rows.push_back(step.num_rows());
  return rows;
}

}  // namespace outrider::testing
