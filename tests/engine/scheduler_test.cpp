#include <algorithm>
#include <array>
#include <cmath>
#include <numeric>

#include "tests/catch.h"
#include "tests/engine/scheduler_cases.h"
#include "tests/engine/toy_model.h"

namespace outrider::testing {
namespace {

using namespace engine;

// Its drafter is always right, unless penalties or biases change the choice.
RigSettings drafting_settings(bool is_asynchronous, int max_drafts) {
  return {.is_asynchronous = is_asynchronous, .budget = {64, 1, 64}, .drafts = {max_drafts}};
}

void check_nothing_is_held(SchedulerRig& rig) {
  const EngineStats stats = rig.loop.stats();
  CHECK(stats.num_running + stats.num_queued + stats.num_context_tokens_used == 0);
  CHECK(rig.caches.pages.num_used() + rig.caches.slots.num_used() == 0);
}

// How often a sequence was begun, which pre-emption makes more than once.
int count_starts(const SchedulerRig& rig) {
  int num_starts = 0;
  for (const kernels::StepLayout& step : rig.steps) {
    num_starts += static_cast<int>(std::ranges::count(step.runs, 0, &kernels::Run::first_position));
  }
  return num_starts;
}

// A request for `token`, again and again.
Request forced_request(TokenId token, int max_new_tokens) {
  Request request = plain_request(3, max_new_tokens);
  request.ignore_end_tokens = false;
  request.sampling.logit_bias = {{token, 100}};
  return request;
}

TEST_CASE("every request gets the tokens that it would get alone, whatever happens around it") {
  const bool is_asynchronous = GENERATE(false, true);
  const std::string drafter = GENERATE("none", "device", "host");
  int num_restarts = 0;
  uint64_t num_accepted = 0;
  uint64_t num_rejected = 0;
  for (int seed = 0; seed < (drafter == "none" ? 40 : 30); ++seed) {
    CAPTURE(is_asynchronous, drafter, seed);
    Dice dice(seed);
    RigSettings settings = random_settings(dice, is_asynchronous);
    if (drafter != "none") add_random_drafting(dice, settings, drafter == "device");
    SchedulerRig rig(settings);
    const int read_one_in = dice.one_in(2) ? 2 : 400;  // slow readers pause their sequences
    for (int turn = 0; turn < 900; ++turn) {
      if (rig.clients.size() < 14 && dice.one_in(turn < 10 ? 2 : 50)) {
        rig.submit(random_request(dice, rig.settings.context_tokens));
      }
      for (const auto& client : rig.clients) {
        if (dice.one_in(read_one_in)) client->read();
        if (dice.one_in(3000)) client->generation.reset();
      }
      rig.loop.advance();
    }
    rig.run_until_idle();

    REQUIRE_NOTHROW(check_every_client(rig));
    check_nothing_is_held(rig);
    if (drafter == "none") CHECK(rig.backend.most_queued_steps == (is_asynchronous ? 2 : 1));
    const DraftStats drafts = rig.loop.stats().drafts;
    num_accepted += drafts.by_accepted.num_tokens();
    num_rejected += drafts.by_length.num_tokens() - drafts.by_accepted.num_tokens();
    CHECK(drafts.by_length.num_reaching(1) == drafts.by_length.num_reaching(std::max(settings.drafts.flags.n_min, 1)));
    num_restarts += std::max(0, count_starts(rig) - static_cast<int>(rig.clients.size()));
  }
  CHECK(num_restarts > 35);
  if (drafter != "none") CHECK(std::min(num_accepted, num_rejected) > 1800);
}

TEST_CASE("sampled drafts share the target's noise, so a drafter with its logits is never wrong") {
  SchedulerRig rig(drafting_settings(GENERATE(false, true), 7));
  Request request = plain_request(60, 1 + 5 * 8 + 3);
  request.ignore_end_tokens = false;
  request.sampling.top_k = 3;
  while (std::ssize(rig.expected_tokens(request)) < request.max_new_tokens) ++*request.sampling.seed;
  const Client& client = rig.submit(request);
  rig.run_until_idle();
  check_finished_as_if_alone(rig, client);
  CHECK(step_rows(rig) == std::vector{60, 8, 8, 8, 8, 8, 3});
  CHECK(client.finish->num_drafts == 5 * 7 + 2);
  CHECK(client.finish->num_accepted_drafts == 5 * 7 + 2);
}

// Pearson's statistic for the first verified token of many replies, binned by its rank under the model.
double chi_square_of_verified_tokens(SchedulerRig& rig) {
  std::array<double, kToyVocabSize> expected{};
  std::array<double, kToyVocabSize> observed{};
  for (int seed = 0; seed < 3000; ++seed) {
    const Client& client =
        rig.submit({.prompt = {0},
                    .max_new_tokens = 3,
                    .sampling = {.temperature = 1, .top_k = 0, .top_p = 1, .min_p = 0, .seed = seed}});
    rig.run_until_idle();
    const std::vector<TokenId> tokens = client.tokens;
    rig.clients.clear();
    if (tokens.size() < 2) continue;
    std::array<float, kToyVocabSize> weights{};
    write_logits(extend_hash(extend_hash(0, 0), tokens[0]), weights.data());
    for (float& weight : weights) weight = std::exp(weight);
    const float chosen = weights[tokens[1]];
    std::ranges::sort(weights);
    ++observed[std::ranges::find(weights, chosen) - weights.begin()];
    const double total = std::accumulate(weights.begin(), weights.end(), 0.0);
    for (int rank = 0; rank < kToyVocabSize; ++rank) expected[rank] += weights[rank] / total;
  }
  double sum = 0;
  for (int rank = 0; rank < kToyVocabSize; ++rank) sum += std::pow(observed[rank] - expected[rank], 2) / expected[rank];
  return sum;
}

TEST_CASE("verified tokens have the model's distribution, by a test that a bias for drafts fails") {
  constexpr double kLimit = 58.3;  // exceeded once in a thousand times, with 29 degrees of freedom
  RigSettings settings = drafting_settings(true, 1);
  settings.drafts.wrong_one_in = 4;
  settings.drafts.flags.sampling = GENERATE(config::DraftSampling::kGreedy, config::DraftSampling::kProbabilistic);
  SchedulerRig rig(settings);
  CHECK(chi_square_of_verified_tokens(rig) < kLimit);
  CHECK(rig.loop.stats().drafts.by_accepted.num_tokens() > 100);
  if (settings.drafts.flags.sampling != config::DraftSampling::kGreedy) return;

  // One row in ten takes the likeliest token, and so mostly accepts its draft whatever the draw.
  rig.backend.tamper = [](std::vector<kernels::SampleRequest>& requests) {
    if (requests.size() == 2 && requests[0].settings.seed % 10 == 0) requests[0].settings.temperature = 0;
  };
  CHECK(chi_square_of_verified_tokens(rig) > 2 * kLimit);
}

TEST_CASE("a stop string inside an accepted draft ends the reply there") {
  SchedulerRig rig(drafting_settings(GENERATE(false, true), 15));
  Request request = plain_request(9, 12);
  request.sampling.temperature = 0;
  const std::vector<TokenId> whole = rig.expected_tokens(request);
  request.stop_strings = {rig.tokenizer.decode(std::span(whole).subspan(3, 2))};
  const Client& client = rig.submit(request);
  rig.run_until_idle();
  CHECK(client.tokens == std::vector(whole.begin(), whole.begin() + 5));
  CHECK(client.finish.value().reason == FinishReason::kStopString);
  CHECK(rig.backend.num_steps == 2);
  CHECK(client.finish->num_accepted_drafts == 4);
  check_nothing_is_held(rig);
}

TEST_CASE("a draft is shortened rather than take another sequence's page") {
  RigSettings settings = drafting_settings(GENERATE(false, true), 15);
  settings.context_tokens = 2 * kernels::kPageTokens;
  settings.budget = {128, 1, 64};
  SchedulerRig rig(settings);
  rig.submit(plain_request(3, 40));
  rig.submit(plain_request(60, 40));
  rig.run_until_idle();
  REQUIRE(rig.steps[1].runs.size() == 2);
  CHECK(rig.steps[1].runs[0].num_drafts == 15);
  CHECK(rig.steps[1].runs[1].num_drafts == 3);
  CHECK(count_starts(rig) == 2);
  for (const auto& client : rig.clients) check_finished_as_if_alone(rig, *client);
}

TEST_CASE("rounds share their steps with prompts, which keep most of the rows") {
  SchedulerRig rig(drafting_settings(GENERATE(false, true), 15));
  rig.submit(plain_request(3, 400));
  rig.submit(plain_request(4, 400));
  rig.loop.advance();
  rig.submit(plain_request(100, 1));
  rig.run_until_idle();
  CHECK(rig.steps[1].output_rows.size() == 16);
  CHECK(rig.steps[1].runs.back().num_rows == 16);
  for (const auto& client : rig.clients) check_finished_as_if_alone(rig, *client);
}

TEST_CASE("steps overlap while the policy drafts nothing") {
  RigSettings settings = drafting_settings(true, 3);
  settings.drafts.flags.n_min = 4;
  SchedulerRig rig(settings);
  rig.submit(plain_request(3, 20));
  rig.loop.advance();
  for (int num_collected = 1; num_collected < 19; ++num_collected, rig.loop.advance()) {
    CHECK(rig.backend.num_steps == num_collected + 1);
  }
}

TEST_CASE("requests without a limit run together, and each fills the whole context") {
  SchedulerRig rig({.is_asynchronous = GENERATE(false, true), .context_tokens = 600});
  for (int i = 0; i < 4; ++i) rig.submit(plain_request(10 + i, -1));
  rig.run_until_idle();
  CHECK(rig.steps[1].runs.size() == 4);
  for (const auto& client : rig.clients) {
    check_finished_as_if_alone(rig, *client);
    CHECK(client->finish->reason == FinishReason::kContextFull);
    CHECK(client->request.prompt.size() + client->tokens.size() == 600);
  }
  CHECK(count_starts(rig) > 4);
  CHECK(count_starts(rig) < 16);
  CHECK(rig.loop.stats().num_prompt_tokens == 10 + 11 + 12 + 13);
  check_nothing_is_held(rig);
}

TEST_CASE("a reader that stops reading holds nobody up, and loses nothing") {
  SchedulerRig rig({.is_asynchronous = GENERATE(false, true), .context_tokens = 640, .max_sequences = GENERATE(1, 2)});
  const Client& deaf = rig.submit(plain_request(5, 600));
  const Client& other = rig.submit(plain_request(6, 600));
  rig.run_until_idle(&deaf);
  check_finished_as_if_alone(rig, other);
  CHECK(rig.loop.stats().num_generated_tokens <= 600 + kMaxUntakenTokens + 1);
  rig.run_until_idle();
  check_finished_as_if_alone(rig, deaf);
}

TEST_CASE("a paused sequence keeps its cache while nobody needs it") {
  SchedulerRig rig({});
  const Client& deaf = rig.submit(plain_request(5, 400));
  rig.submit(plain_request(6, 400));
  rig.run_until_idle(&deaf);
  rig.run_until_idle();
  CHECK(count_starts(rig) == 2);
}

TEST_CASE("requests beyond the slots wait in order") {
  SchedulerRig rig({.max_sequences = 2});
  for (int i = 1; i <= 5; ++i) rig.submit(plain_request(i, 10));
  CHECK(rig.loop.stats().num_queued == 5);
  rig.loop.advance();
  CHECK(rig.loop.stats().num_running == 2);
  CHECK(rig.loop.stats().num_queued == 3);
  rig.run_until_idle();
  std::vector<int> prompt_order;
  for (const kernels::StepLayout& step : rig.steps) {
    for (const kernels::Run& run : step.runs) {
      if (run.first_position == 0) prompt_order.push_back(run.num_rows);
    }
  }
  CHECK(prompt_order == std::vector{1, 2, 3, 4, 5});
}

TEST_CASE("steps are whole tiles while prompts wait, and half size while anything decodes") {
  SchedulerRig rig({.is_asynchronous = GENERATE(false, true), .context_tokens = 8192, .budget = {2100, 256}});
  rig.submit(plain_request(2500, 5));
  rig.submit(plain_request(4000, 1));
  rig.run_until_idle();
  CHECK(step_rows(rig) == std::vector{2048, 2048, 1024, 1024, 359, 1});
}

TEST_CASE("a step that streams wait for keeps to its own limit") {
  SchedulerRig rig({.context_tokens = 8192, .budget = {.max_rows = 2048, .row_tile = 256, .max_shared_rows = 512}});
  rig.submit(plain_request(2048, 3));
  rig.submit(plain_request(3000, 1));
  rig.run_until_idle();
  CHECK(step_rows(rig) == std::vector{2048, 512, 512, 1978});
}

TEST_CASE("only a sequence that ends by its token costs an extra step, and only when steps are queued") {
  const bool is_asynchronous = GENERATE(false, true);
  SchedulerRig rig({.is_asynchronous = is_asynchronous});
  SECTION("by length") {
    const int max_new_tokens = GENERATE(0, 1, 2, 7);
    const Client& client = rig.submit(plain_request(3, max_new_tokens));
    rig.run_until_idle();
    CHECK(std::ssize(client.tokens) == max_new_tokens);
    CHECK(client.finish.value().reason == FinishReason::kLength);
    CHECK(rig.backend.num_steps == std::max(max_new_tokens, 1));
  }
  SECTION("by the end token") {
    const Client& client = rig.submit(forced_request(kToyEndToken, -1));
    rig.run_until_idle();
    CHECK(client.tokens == std::vector{kToyEndToken});
    CHECK(client.text.empty());
    CHECK(client.finish.value().reason == FinishReason::kEndToken);
    CHECK(rig.backend.num_steps == (is_asynchronous ? 2 : 1));
  }
}

TEST_CASE("a cancelled request is in no later step") {
  SchedulerRig rig({.is_asynchronous = GENERATE(false, true)});
  Client& client = rig.submit(plain_request(GENERATE(3, 900), -1));
  for (int i = 0; i < 3; ++i) rig.loop.advance();
  client.read();
  client.generation.reset();
  const int num_steps = rig.backend.num_steps;
  rig.run_until_idle();
  CHECK(rig.backend.num_steps == num_steps);
  CHECK(client.num_wakes == 0);
  check_nothing_is_held(rig);
}

TEST_CASE("a reader may cancel from its own wake-up") {
  SchedulerRig rig({});
  std::unique_ptr<Generation> generation;
  generation = rig.loop.submit(plain_request(3, -1), [&] { generation.reset(); });
  rig.run_until_idle();
  CHECK(rig.backend.num_steps == 2);
  check_nothing_is_held(rig);
}

TEST_CASE("text stops before a stop string, and what was held back is released at the end") {
  SchedulerRig rig({});
  Request request = forced_request(0, 3);
  request.stop_strings = {"aaa"};
  const Client& stopped = rig.submit(request);
  request.stop_strings = {"aaab"};
  const Client& held = rig.submit(request);
  const Client& silent = rig.submit(forced_request(kToyControlToken, 3));
  rig.run_until_idle();
  CHECK(stopped.text.empty());
  CHECK(stopped.finish.value().reason == FinishReason::kStopString);
  CHECK(stopped.finish->detail == "aaa");
  CHECK(held.finish.value().text == "aaa");
  CHECK(held.finish->reason == FinishReason::kLength);
  CHECK(silent.tokens.size() == 3);
  CHECK(silent.text.empty());
}

TEST_CASE("requests without a seed differ") {
  SchedulerRig rig({});
  Request request = plain_request(3, 60);
  request.sampling.seed.reset();
  const Client& first = rig.submit(request);
  const Client& second = rig.submit(request);
  rig.run_until_idle();
  CHECK(first.tokens != second.tokens);
}

TEST_CASE("a bad request is refused with its cause, and nothing is queued") {
  SchedulerRig rig({.context_tokens = 100});
  const auto check_refused = [&](const std::string& cause, const std::function<void(Request&)>& spoil) {
    Request request = plain_request(3, 1);
    spoil(request);
    CHECK_THROWS_AS(rig.submit(request), RequestError);
    CHECK_THROWS_WITH(rig.submit(request), ContainsSubstring(cause));
  };
  check_refused("empty", [](Request& r) { r.prompt.clear(); });
  check_refused("shorter than the context of 100", [](Request& r) { r.prompt.resize(100); });
  check_refused("token id -1", [](Request& r) { r.prompt[1] = kernels::kLastSampled; });
  check_refused("token id 30", [](Request& r) { r.prompt[1] = kToyVocabSize; });
  check_refused("in the end tokens", [](Request& r) { r.end_tokens = {kToyVocabSize}; });
  check_refused("tokens to generate", [](Request& r) { r.max_new_tokens = -2; });
  check_refused("log-probabilities", [](Request& r) { r.num_top_logprobs = kernels::kMaxTopLogprobs + 1; });
  check_refused("stop strings", [](Request& r) { r.stop_strings.resize(2000, "x"); });
  check_refused("temperature", [](Request& r) { r.sampling.temperature = NAN; });
  check_refused("top_p", [](Request& r) { r.sampling.top_p = 1.5F; });
  check_refused("min_p", [](Request& r) { r.sampling.min_p = NAN; });
  check_refused("repeat_penalty", [](Request& r) { r.sampling.repeat_penalty = 0; });
  check_refused("repeat_last_n", [](Request& r) { r.sampling.penalty_window_tokens = -2; });
  check_refused("in logit_bias", [](Request& r) { r.sampling.logit_bias = {{kToyVocabSize, 1}}; });
  check_refused("finite", [](Request& r) { r.sampling.logit_bias = {{1, INFINITY}}; });
  check_refused("no token", [](Request& r) {
    for (TokenId token = 0; token < kToyEndToken; ++token) r.sampling.logit_bias.emplace_back(token, -INFINITY);
  });
  CHECK_FALSE(rig.loop.advance());
}

}  // namespace
}  // namespace outrider::testing
