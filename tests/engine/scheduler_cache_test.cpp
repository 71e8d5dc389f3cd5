// The prefix cache, through the step loop.
#include <malloc.h>

#include <algorithm>

#include "engine/cache/prefix_cache.h"
#include "tests/catch.h"
#include "tests/engine/scheduler_cases.h"
#include "tests/engine/toy_model.h"

namespace outrider::testing {
namespace {

using namespace engine;
using Tokens = std::vector<TokenId>;

RigSettings caching_settings(bool is_recurrent, int max_drafts = 0) {
  return {.context_tokens = 4096,
          .budget = {256, 1, 64},
          .drafts = {max_drafts},
          .is_recurrent = is_recurrent,
          .num_snapshots = is_recurrent ? 8 : 0};
}

Tokens letters(Dice& dice, int count) {
  Tokens tokens(count);
  for (TokenId& token : tokens) token = dice.between(0, 25);
  return tokens;
}

Tokens operator+(Tokens first, const Tokens& second) {
  first.insert(first.end(), second.begin(), second.end());
  return first;
}

Request request_for(Tokens prompt, int max_new_tokens = 5) {
  Request request = plain_request(0, max_new_tokens);
  request.prompt = std::move(prompt);
  request.sampling.logit_bias = {{kToyControlToken, -100}};
  return request;
}

const Client& serve(SchedulerRig& rig, Request request) {
  const Client& client = rig.submit(std::move(request));
  rig.run_until_idle();
  check_finished_as_if_alone(rig, client);
  return client;
}

int num_reused(SchedulerRig& rig, Request request) { return serve(rig, std::move(request)).finish->num_cached_tokens; }

TEST_CASE("of three prompts that share a prefix of any length, the third reuses at least 95% of it") {
  const bool is_recurrent = GENERATE(false, true);
  const int max_drafts = GENERATE(0, 5);
  const int suffix_tokens = GENERATE(1, 40);
  SchedulerRig rig(caching_settings(is_recurrent, max_drafts));  // whose pools soon fill up
  Dice dice(1);
  for (int length = 1; length < 700; length += length < 70 ? 1 : 61) {
    CAPTURE(is_recurrent, max_drafts, suffix_tokens, length);
    const Tokens prefix = letters(dice, length);
    std::vector<int> reused;
    for (const TokenId first : {0, 1, 2}) {
      reused.push_back(num_reused(rig, request_for(prefix + Tokens{first} + letters(dice, suffix_tokens - 1), 3)));
    }
    rig.clients.clear();
    REQUIRE(reused[2] >= 0.95 * length);
    if (!is_recurrent) REQUIRE(reused[1] >= length);
  }
}

TEST_CASE("a chat's new turn starts from the last turn's end, in two steps, whatever the template drops") {
  const bool keeps_replies = GENERATE(false, true);
  SchedulerRig rig(caching_settings(true, GENERATE(0, 5)));
  Dice dice(2);
  const Tokens opening{kToyEndToken, 3, kToyControlToken, 4, 5};
  const Tokens thinking{kToyControlToken, 6};
  Tokens chat = letters(dice, 1000) + opening;
  Tokens reply = serve(rig, request_for(chat + thinking, 40)).tokens;
  for (int turn = 0; turn < 20; ++turn) {
    CAPTURE(keeps_replies, turn);
    // At worst it goes back to the end of the user's turn, or to before the last round's drafts.
    const int least = static_cast<int>(keeps_replies ? chat.size() + thinking.size() + 40 - 6 : chat.size() - 4);
    chat = chat + (keeps_replies ? thinking + reply : letters(dice, 25)) + letters(dice, 30) + opening;
    const size_t first_step = rig.steps.size();
    const Client& client = serve(rig, request_for(chat + thinking, 40));
    REQUIRE(client.finish->num_cached_tokens >= least);
    REQUIRE(rig.steps[first_step + 1].output_rows.size() == 1);
    reply = client.tokens;
  }
  if (keeps_replies) CHECK(rig.caches.pages.num_used() == pages_for(static_cast<int>(chat.size()) + 2 + 39));
}

TEST_CASE("the second chat with a long system prompt reuses it") {
  SchedulerRig rig(caching_settings(true));
  Dice dice(3);
  const Tokens system = letters(dice, 400) + Tokens{kToyEndToken};
  serve(rig, request_for(system + Tokens{1} + letters(dice, 100) + Tokens{kToyEndToken, 1}));
  CHECK(num_reused(rig, request_for(system + Tokens{2} + letters(dice, 100))) == 401);
}

TEST_CASE("choices that are submitted together compute their prompt once") {
  RigSettings settings = caching_settings(GENERATE(false, true));
  settings.is_asynchronous = GENERATE(false, true);
  const int length = GENERATE(5, 64, 3700);  // the longest fits only once
  SchedulerRig rig(settings);
  for (int seed = 0; seed < 4; ++seed) {
    Request request = plain_request(length, 10);
    request.sampling.seed = seed;
    rig.submit(request);
  }
  rig.run_until_idle();
  check_every_client(rig);
  const EngineStats stats = rig.loop.stats();
  CHECK(stats.num_prompt_tokens <= static_cast<uint64_t>(length) + 3 * std::clamp(length / 32, 1, 8));
  CHECK(stats.num_prompt_tokens + stats.num_cached_prompt_tokens == 4U * length);
  CHECK(stats.num_cache_lookups == 4);
  CHECK(stats.num_cache_hits == 3);
  CHECK(std::ranges::any_of(rig.steps, [](const kernels::StepLayout& step) { return step.runs.size() == 4; }));
}

TEST_CASE("prompts that arrive together share the prefix that one of them has yet to compute") {
  SchedulerRig rig(caching_settings(GENERATE(false, true)));
  Dice dice(4);
  const Tokens prefix = letters(dice, GENERATE(100, 512, 700));
  for (const TokenId first : {0, 1, 2}) rig.submit(request_for(prefix + Tokens{first} + letters(dice, 100)));
  rig.run_until_idle();
  check_every_client(rig);
  CHECK(rig.loop.stats().num_cached_prompt_tokens == 2 * prefix.size());
}

TEST_CASE("a client that leaves during prefill stops the work, and the next finds what was computed") {
  SchedulerRig rig(caching_settings(GENERATE(false, true)));
  Client& leaver = rig.submit(plain_request(3000, 5));
  for (int i = 0; i < 3; ++i) rig.loop.advance();
  leaver.generation.reset();
  const int num_rows = rig.backend.num_rows;
  rig.run_until_idle();
  CHECK(rig.backend.num_rows == num_rows);
  CHECK(num_reused(rig, plain_request(3000, 5)) == num_rows);
}

TEST_CASE("a request that opts out of the cache neither reuses a prefix nor leaves one") {
  SchedulerRig rig(caching_settings(GENERATE(false, true)));
  Request bypassing = plain_request(200, 5);
  bypassing.cache_prompt = false;
  serve(rig, bypassing);
  CHECK(step_rows(rig).front() == 200);
  CHECK(rig.caches.pages.num_used() + rig.caches.snapshots.num_used() == 0);
  CHECK(num_reused(rig, plain_request(200, 5)) == 0);
  CHECK(num_reused(rig, bypassing) == 0);
  CHECK(num_reused(rig, plain_request(200, 5)) >= 190);
  CHECK(rig.loop.stats().num_cache_lookups == 2);
}

TEST_CASE("a prompt that fills the pool goes on from a cached page that there is no room to copy") {
  RigSettings settings = caching_settings(GENERATE(false, true));
  settings.context_tokens = 256;
  SchedulerRig rig(settings);
  serve(rig, plain_request(230, 0));
  CHECK(num_reused(rig, plain_request(240, 10)) == 230);
}

TEST_CASE("the least recently used prefix goes first, from its end") {
  RigSettings settings = caching_settings(false);
  settings.context_tokens = 640;
  SchedulerRig rig(settings);
  Dice dice(5);
  const Tokens first = Tokens{0} + letters(dice, 255);
  const Tokens second = Tokens{1} + letters(dice, 255);
  for (const Tokens& prompt : {first, second, first}) serve(rig, request_for(prompt, 0));
  CHECK(rig.loop.stats().num_idle_cached_tokens == 512);
  serve(rig, request_for(Tokens{2} + letters(dice, 191), 0));
  CHECK(rig.loop.stats().num_evictions == 1);
  CHECK(num_reused(rig, request_for(second, 0)) == 192);
}

TEST_CASE("prefixes under different keys are apart") {
  SchedulerRig rig(caching_settings(false));
  const Tokens tokens{1, 2, 3};
  const int32_t page = rig.caches.pages.allocate();
  {
    PrefixCache cache(rig.caches);
    cache.add({7, tokens}, {&page, 1});
    CHECK(cache.find({7, tokens}).pages == std::vector{page});
    CHECK(cache.find({8, tokens}).num_known_tokens == 0);
  }
  CHECK_FALSE(rig.caches.pages.is_shared(page));
}

TEST_CASE("a key whose prefixes are all evicted holds no memory") {
  constexpr size_t kNumKeys = 10000;
  SchedulerRig rig(caching_settings(false));
  const Tokens tokens{1, 2, 3};
  const int32_t page = rig.caches.pages.allocate();
  PrefixCache cache(rig.caches);
  const size_t bytes_before = mallinfo2().uordblks;
  for (uint64_t key = 0; key < kNumKeys; ++key) {
    cache.add({key, tokens}, {&page, 1});
    cache.evict_page([](int32_t) { return false; });
  }
  CHECK(mallinfo2().uordblks < bytes_before + kNumKeys);
}

}  // namespace
}  // namespace outrider::testing
