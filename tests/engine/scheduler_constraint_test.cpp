// Constraints, end tokens, stopping and scoring in the step loop.
#include <algorithm>
#include <cmath>
#include <stdexcept>

#include "tests/catch.h"
#include "tests/engine/scheduler_cases.h"
#include "tests/engine/toy_model.h"

namespace outrider::testing {
namespace {

using namespace engine;

// The tokens that may follow a reply so far, as bits; 0 for all.
using Rule = std::function<uint32_t(std::span<const TokenId>)>;

class RuleConstraint final : public TokenConstraint {
 public:
  explicit RuleConstraint(Rule rule) : rule_(std::move(rule)) {}

  bool fill_mask(std::span<uint32_t> mask) override { return (mask[0] = rule_(reply_)) != 0; }
  bool accept(TokenId token) override {
    const uint32_t mask = rule_(reply_);
    if (mask != 0 && !kernels::is_allowed(&mask, token)) return false;
    reply_.push_back(token);
    return true;
  }
  void roll_back(int num_tokens) override {
    expect(num_tokens <= kernels::kMaxDrafts && num_tokens <= std::ssize(reply_), "only drafts are rolled back");
    reply_.resize(reply_.size() - num_tokens);
  }

 private:
  Rule rule_;
  std::vector<TokenId> reply_;
};

class RuleSource final : public ConstraintSource {
 public:
  explicit RuleSource(Rule rule) : rule_(std::move(rule)) {}
  std::unique_ptr<TokenConstraint> start() const override { return std::make_unique<RuleConstraint>(rule_); }

 private:
  Rule rule_;
};

Request ruled(Request request, Rule rule) {
  request.constraint = std::make_shared<RuleSource>(std::move(rule));
  return request;
}

// It depends on the last tokens and on their number, and always allows one that no random request bans.
uint32_t erratic_rule(std::span<const TokenId> reply) {
  uint64_t hash = reply.size();
  for (const TokenId token : reply.last(std::min<size_t>(reply.size(), 20))) {
    expect(token != kToyEndToken, "no mask is asked for after an end token");
    hash = extend_hash(hash, token);
  }
  return hash % 3 == 0 ? 0 : static_cast<uint32_t>(hash >> 8U | hash >> 32U) | 1U << 10U;
}

void check_scores(const Client& client) {
  const std::vector<TokenId>& prompt = client.request.prompt;
  REQUIRE(client.scores.size() == (client.request.scores_prompt ? prompt.size() - 1 : 0));
  uint64_t hash = 0;
  for (size_t i = 0; i < client.scores.size(); ++i) {
    std::array<float, kToyVocabSize> logits{};
    write_logits(hash = extend_hash(hash, prompt[i]), logits.data());
    double total = 0;
    for (const float logit : logits) total += std::exp(logit);
    const TokenEvent& score = client.scores[i];
    expect(score.token == prompt[i + 1], "scores are the prompt's, in order");
    expect(std::abs(score.logprob - (logits[score.token] - std::log(total))) < 1e-5, "a score is the model's");
    expect(std::ssize(score.top_logprobs) == std::max(client.request.num_top_logprobs, 0), "it has its alternatives");
  }
}

TEST_CASE("constrained and scored requests get what they would alone, with drafts, pauses and the cache") {
  uint64_t num_accepted = 0;
  uint64_t num_pauses = 0;
  for (int seed = 0; seed < 60; ++seed) {
    CAPTURE(seed);
    Dice dice(seed);
    RigSettings settings = random_settings(dice, !dice.one_in(3));
    settings.num_snapshots = dice.between(0, 4);
    if (!dice.one_in(3)) add_random_drafting(dice, settings, dice.one_in(2));
    SchedulerRig rig(settings);
    for (int turn = 0; turn < 200; ++turn) {
      if (rig.clients.size() < 8 && dice.one_in(5)) {
        Request request = random_request(dice, settings.context_tokens);
        if (request.max_new_tokens < 0) request.max_new_tokens = 70;
        request.scores_prompt = dice.one_in(3);
        request.num_top_logprobs = dice.between(-1, 2);
        rig.submit(dice.one_in(4) ? request : ruled(request, erratic_rule));
      }
      rig.loop.advance();
    }
    rig.run_until_idle();
    REQUIRE_NOTHROW(check_every_client(rig));
    for (const auto& client : rig.clients) REQUIRE_NOTHROW(check_scores(*client));
    num_accepted += rig.loop.stats().drafts.by_accepted.num_tokens();
    num_pauses += rig.loop.stats().num_pauses;
  }
  CHECK(num_accepted > 200);
  CHECK(num_pauses > 5);
}

TEST_CASE("a mask is worked out while the device has its step's pass still to run") {
  SchedulerRig rig({.budget = {64, 1, 64}, .drafts = {GENERATE(0, 3)}});
  std::vector<int> passes_ahead;
  const auto rule = [&](std::span<const TokenId> /*reply*/) {
    passes_ahead.push_back(rig.num_queued_passes - rig.backend.num_steps);
    return 0U;
  };
  rig.submit(ruled(plain_request(3, 20), rule));
  rig.run_until_idle();
  // Only following a token that no pass is queued for may come between steps: the last, or those of a round.
  const auto num_between = std::ranges::count(passes_ahead, 0);
  CHECK(num_between == (rig.drafter ? 20 : 1));
  CHECK(std::ssize(passes_ahead) - num_between >= 20);
}

TEST_CASE("the draft policy is told whether a constraint left few choices for a sequence's last token") {
  std::vector<Round> rounds;
  SchedulerRig rig({.drafts = {.max_drafts = 3, .rounds = &rounds}});
  const auto is_steered = [](size_t num_earlier_tokens) { return num_earlier_tokens % 7 < 2; };
  const auto rule = [&](std::span<const TokenId> reply) { return is_steered(reply.size()) ? 1U << 10U : ~0U; };
  rig.submit(ruled(plain_request(5, 60), rule));
  rig.run_until_idle();
  size_t num_tokens = 1;
  for (const Round& round : rounds) {
    const RoundEntry& entry = round.entries.at(0);
    if (entry.length > 0) CHECK(entry.is_steered == is_steered(num_tokens - 1));
    num_tokens += 1 + entry.num_accepted;
  }
  CHECK(num_tokens == 60);
  CHECK(rounds.size() < 50);
}

TEST_CASE("a constraint wins over bans that would leave no token") {
  SchedulerRig rig({});
  const Client& client = rig.submit(ruled(
      plain_request(3, 9), [](std::span<const TokenId> reply) { return 1U << (reply.size() < 2 ? 4 : kToyEndToken); }));
  rig.run_until_idle();
  CHECK(client.tokens == std::vector{4, 4, kToyEndToken});
  CHECK(client.finish.value().reason == FinishReason::kEndToken);
}

TEST_CASE("a constraint that fails ends only its own request") {
  SchedulerRig rig({.is_asynchronous = GENERATE(false, true)});
  const Client& failing = rig.submit(ruled(plain_request(3, 9), [](std::span<const TokenId> reply) {
    return reply.size() < 4 ? 0U : throw std::runtime_error("too deep");
  }));
  const Client& other = rig.submit(plain_request(4, 9));
  rig.run_until_idle();
  CHECK(failing.finish.value().reason == FinishReason::kError);
  CHECK_THAT(failing.finish->detail, ContainsSubstring("too deep"));
  check_finished_as_if_alone(rig, other);
}

TEST_CASE("a request's own end tokens replace the model's") {
  SchedulerRig rig({});
  Request request = ruled(plain_request(3, 9), [](std::span<const TokenId> reply) {
    return 1U << (reply.empty() ? kToyEndToken : reply.size());
  });
  request.ignore_end_tokens = false;
  request.end_tokens = {2};
  const Client& client = rig.submit(request);
  rig.run_until_idle();
  CHECK(client.tokens == std::vector{kToyEndToken, 1, 2});
  CHECK(client.text == "b");
  CHECK(client.finish.value().reason == FinishReason::kEndToken);
}

TEST_CASE("a reader can stop a request that runs or waits, and gets its finish") {
  SchedulerRig rig({.is_asynchronous = GENERATE(false, true), .max_sequences = 1});
  const Client& running = rig.submit(plain_request(3, -1));
  const Client& waiting = rig.submit(plain_request(4, -1));
  for (int i = 0; i < 5; ++i) rig.loop.advance();
  const int num_steps = rig.backend.num_steps;
  for (const Client* client : {&running, &waiting}) client->generation->stop();
  rig.run_until_idle();
  CHECK(rig.backend.num_steps == num_steps);
  CHECK(running.finish.value().reason == FinishReason::kStopString);
  CHECK((running.tokens.size() == 5 && running.finish->num_generated_tokens == 5));
  CHECK(waiting.finish.value().reason == FinishReason::kStopString);
  CHECK(rig.caches.slots.num_used() == 0);
}

TEST_CASE("a prompt is scored as many rows a step as have logits, and none of it comes from the cache") {
  SchedulerRig rig({.budget = {256, 1, 40}, .is_recurrent = false});
  Request request = plain_request(100, 0);
  rig.submit(request);
  rig.run_until_idle();
  request.scores_prompt = true;
  const Client& client = rig.submit(request);
  rig.run_until_idle();
  check_scores(client);
  CHECK(step_rows(rig) == std::vector{100, 40, 40, 20});
  CHECK(client.finish.value().num_cached_tokens == 0);
}

}  // namespace
}  // namespace outrider::testing
