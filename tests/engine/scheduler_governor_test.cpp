// The step loop under overload, and when memory runs short.
#include <algorithm>

#include "tests/catch.h"
#include "tests/engine/scheduler_cases.h"
#include "tests/engine/toy_model.h"

namespace outrider::testing {
namespace {

using namespace engine;

constexpr size_t kLargeItemBytes = kernels::kRegionGranuleBytes;  // so that each is backed by itself

// Most begin as an earlier client's prompt and reply did.
Request related_request(Dice& dice, const SchedulerRig& rig) {
  const int context_tokens = rig.settings.context_tokens;
  Request request = random_request(dice, context_tokens);
  if (request.max_new_tokens < 0 && !dice.one_in(6)) request.max_new_tokens = dice.between(0, 80);
  request.cache_prompt = !dice.one_in(10);
  if (rig.clients.empty() || dice.one_in(5)) return request;
  const Client& earlier = *rig.clients[dice.between(0, static_cast<int>(rig.clients.size()) - 1)];
  std::vector<TokenId> prompt = earlier.request.prompt;
  if (dice.one_in(2)) prompt.insert(prompt.end(), earlier.tokens.begin(), earlier.tokens.end());
  if (dice.one_in(2)) prompt.resize(dice.between(1, static_cast<int>(prompt.size())));
  if (!dice.one_in(4)) prompt.insert(prompt.end(), request.prompt.begin(), request.prompt.end());
  prompt.resize(std::min<size_t>(prompt.size(), context_tokens - 1));
  request.prompt = prompt;
  return request;
}

// Keeps ten times as many clients coming as there are slots, and lets some of them leave.
void overload(SchedulerRig& rig, Dice& dice, int num_turns, const std::function<void()>& disturb) {
  const int read_one_in = dice.one_in(4) ? 300 : 2;
  std::vector<Client*> open;
  for (int turn = 0; turn < num_turns; ++turn) {
    try {
      if (std::ssize(open) < 10 * rig.settings.max_sequences) open.push_back(&rig.submit(related_request(dice, rig)));
    } catch (const QueueFull& refusal) {
      expect(refusal.retry_after_seconds >= 1, "a refusal says when to come back");
    }
    for (Client* client : open) {
      if (dice.one_in(read_one_in)) client->read();
      if (dice.one_in(400)) client->generation.reset();
    }
    std::erase_if(open, [](const Client* client) { return client->finish || !client->generation; });
    disturb();
    rig.loop.advance();
    const EngineStats stats = rig.loop.stats();
    expect(stats.num_queued + stats.num_running <= rig.settings.max_queued + rig.settings.max_sequences,
           "the queue is bounded");
  }
}

void check_pools_end_empty(SchedulerRig& rig) {
  const EngineStats stats = rig.loop.stats();
  CHECK(stats.num_running + stats.num_queued + stats.num_context_tokens_used + rig.caches.slots.num_used() == 0);
  CHECK(stats.num_idle_cached_tokens == rig.caches.pages.num_used() * kernels::kPageTokens);
  CHECK(stats.stalled_seconds == 0);
  rig.loop.set_memory_shortage(true);
  rig.run_until_idle();
  CHECK(rig.caches.pages.num_used() + rig.caches.snapshots.num_used() == 0);
  CHECK(rig.backend.held_bytes == 0);
}

RigSettings random_caching_settings(Dice& dice) {
  RigSettings settings = random_settings(dice, !dice.one_in(3));
  if (dice.one_in(2)) add_random_drafting(dice, settings, dice.one_in(2));
  settings.is_recurrent = !dice.one_in(3);
  settings.num_snapshots = settings.is_recurrent ? dice.between(0, 12) : 0;
  settings.max_queued = dice.between(0, 12 * settings.max_sequences);
  return settings;
}

TEST_CASE("at ten times the load, with disconnects, every admitted request ends correctly and the pools end empty") {
  EngineStats sums;
  for (int seed = 0; seed < 40; ++seed) {
    CAPTURE(seed);
    Dice dice(seed);
    SchedulerRig rig(random_caching_settings(dice));
    REQUIRE_NOTHROW(overload(rig, dice, 300, [] {}));
    rig.run_until_idle();
    REQUIRE_NOTHROW(check_every_client(rig));
    const EngineStats stats = rig.loop.stats();
    sums.num_cache_hits += stats.num_cache_hits;
    sums.num_evictions += stats.num_evictions;
    sums.num_pauses += stats.num_pauses;
    sums.num_refusals += stats.num_refusals;
    check_pools_end_empty(rig);
  }
  CHECK(std::min({sums.num_cache_hits, sums.num_evictions, sums.num_pauses, sums.num_refusals}) > 10);
}

TEST_CASE("shortages and denials of memory at random times lose no request") {
  for (int seed = 0; seed < 15; ++seed) {
    CAPTURE(seed);
    Dice dice(seed);
    RigSettings settings = random_caching_settings(dice);
    settings.item_bytes = kLargeItemBytes / 4;
    SchedulerRig rig(settings);
    const auto disturb = [&] {
      if (dice.one_in(15)) rig.loop.set_memory_shortage(dice.one_in(3));
      if (dice.one_in(30)) rig.backend.max_held_bytes = dice.between(0, 6) * kLargeItemBytes;
    };
    REQUIRE_NOTHROW(overload(rig, dice, 300, disturb));
    rig.loop.set_memory_shortage(false);
    rig.backend.max_held_bytes = SIZE_MAX;
    rig.run_until_idle();
    REQUIRE_NOTHROW(check_every_client(rig));
    check_pools_end_empty(rig);
  }
}

TEST_CASE("in a shortage nothing starts, what runs finishes in the memory that it needs, and the pools grow again") {
  SchedulerRig rig({.is_asynchronous = GENERATE(false, true), .num_snapshots = 4, .item_bytes = kLargeItemBytes});
  Request other = plain_request(500, 3);
  other.prompt.front() = 9;
  rig.submit(other);
  const Client& running = rig.submit(plain_request(70, 40));  // in a high slot and high pages
  while (!rig.clients.front()->finish) {
    rig.loop.advance();
    rig.clients.front()->read();
  }
  rig.loop.set_memory_shortage(true);
  const Client& held_back = rig.submit(plain_request(5, 5));
  rig.loop.advance();
  CHECK(rig.backend.held_bytes == (2 + 1) * kLargeItemBytes);
  rig.run_until_idle();
  check_finished_as_if_alone(rig, running);
  CHECK(rig.backend.held_bytes == 0);
  const EngineStats stats = rig.loop.stats();
  CHECK((stats.is_short_of_memory && stats.num_queued == 1 && stats.stalled_seconds == 0));

  rig.loop.set_memory_shortage(false);
  rig.run_until_idle();
  check_finished_as_if_alone(rig, held_back);
  CHECK(rig.caches.snapshots.num_used() > 0);
  CHECK_FALSE(rig.loop.stats().is_short_of_memory);
}

TEST_CASE("where memory is denied, snapshots give way, and then a request waits and tries again by itself") {
  SchedulerRig rig({.max_sequences = 1, .num_snapshots = 4, .item_bytes = kLargeItemBytes});
  for (const bool is_short : {true, false}) {
    rig.loop.set_memory_shortage(is_short);
    rig.loop.advance();
  }
  rig.backend.max_held_bytes = 6 * kLargeItemBytes;
  REQUIRE(rig.caches.slots.can_hold(1));
  REQUIRE(rig.caches.snapshots.can_hold(3));
  const Client& fitting = rig.submit(plain_request(300, 5));
  rig.run_until_idle();
  check_finished_as_if_alone(rig, fitting);

  const Client& waiting = rig.submit(plain_request(600, 5));
  rig.run_until_idle();
  CHECK_FALSE(waiting.finish);
  CHECK(rig.loop.stats().is_short_of_memory);
  rig.backend.max_held_bytes = SIZE_MAX;
  rig.loop.doorbell().wait();
  rig.run_until_idle();
  check_finished_as_if_alone(rig, waiting);
}

TEST_CASE("the cache gives way before a sequence does, and a paused sequence goes on from what is left of it") {
  SchedulerRig rig({.context_tokens = 640, .is_recurrent = false});
  Request request = plain_request(600, 0);
  for (const int max_new_tokens : {0, 200, 200, 400, 400}) {
    ++request.prompt.front();
    request.max_new_tokens = max_new_tokens;
    rig.submit(request);
    request.prompt.resize(10);
    if (rig.clients.size() % 2 == 1) rig.run_until_idle();
    if (rig.clients.size() == 3) CHECK((rig.loop.stats().num_evictions > 0 && rig.loop.stats().num_pauses == 0));
  }
  check_every_client(rig);
  CHECK(rig.loop.stats().num_pauses == 1);
  CHECK(rig.backend.num_rows < 600 + 2 * 210 + 2 * 410 + 2 * kernels::kPageTokens + 1);
}

TEST_CASE("a prompt goes on when a later one parts from it just where its last chunk ended") {
  SchedulerRig rig({.is_asynchronous = false, .max_sequences = 1, .num_snapshots = 4});
  Request request = plain_request(300, 2);
  rig.submit(request);
  rig.loop.advance();
  TokenId& next = request.prompt.at(rig.backend.num_rows);
  next = (next + 1) % 26;
  rig.submit(request);
  rig.run_until_idle();
  CHECK((rig.clients.front()->finish && rig.clients.back()->finish));
  check_every_client(rig);
}

TEST_CASE("the queue is bounded by its tokens too") {
  constexpr int kPromptTokens = 30000;
  SchedulerRig rig({.context_tokens = 32768});
  const Request request = plain_request(kPromptTokens, 1);
  for (int i = 0; i < max_queued_tokens(32768) / kPromptTokens; ++i) rig.submit(request);
  CHECK_THROWS_WITH(rig.submit(request), ContainsSubstring("prompt tokens is full"));
  rig.loop.advance();  // the first starts, and so leaves the queue
  rig.submit(request);
  CHECK_THROWS_AS(rig.submit(request), QueueFull);
}

TEST_CASE("a full queue refuses, until a place is free") {
  SchedulerRig rig({.max_sequences = 2, .max_queued = GENERATE(0, 3)});
  for (int i = 0; i < 2 + rig.settings.max_queued; ++i) rig.submit(plain_request(3, 50));
  CHECK_THROWS_AS(rig.submit(plain_request(3, 50)), QueueFull);
  rig.loop.advance();
  CHECK_THROWS_WITH(rig.submit(plain_request(3, 50)), ContainsSubstring("queue"));
  CHECK(rig.loop.stats().num_refusals == 2);
  rig.clients.back()->generation.reset();
  rig.loop.advance();
  rig.submit(plain_request(3, 50));
  rig.run_until_idle();
  check_every_client(rig);
}

TEST_CASE("the time since the last step can be read while the loop is inside one") {
  SchedulerRig rig({});
  std::vector<double> readings;
  rig.backend.tamper = [&](auto& /*requests*/) {
    for (int i = 0; i < 2; ++i) readings.push_back(rig.loop.stats().stalled_seconds);
  };
  rig.submit(plain_request(3, 1));
  rig.run_until_idle();
  CHECK((readings.at(0) > 0 && readings.at(1) >= readings.at(0)));
  const EngineStats stats = rig.loop.stats();
  CHECK((stats.stalled_seconds == 0 && stats.num_step_runs == 1 && stats.longest_sequence_tokens == 4));
}

TEST_CASE("a stall is timed from a request's arrival, and whoever has the last reply sees none") {
  SchedulerRig rig({.is_asynchronous = GENERATE(false, true)});
  const bool is_stopped = GENERATE(false, true);
  double last_reading = -1;
  const auto generation =
      rig.loop.submit(plain_request(3, 20), [&] { last_reading = rig.loop.stats().stalled_seconds; });
  CHECK(rig.loop.stats().stalled_seconds > 0);
  while (!generation->take().finish) {
    rig.loop.advance();
    if (is_stopped) generation->stop();
  }
  CHECK(last_reading == 0);
}

TEST_CASE("an errand that hangs is a stall") {
  SchedulerRig rig({});
  double reading = 0;
  rig.loop.post([&] { reading = rig.loop.stats().stalled_seconds; });
  rig.run_until_idle();
  CHECK((reading > 0 && rig.loop.stats().stalled_seconds == 0));
}

}  // namespace
}  // namespace outrider::testing
