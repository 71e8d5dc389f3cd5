#include "engine/slots.h"

#include <algorithm>
#include <thread>

#include "engine/slots/keeper.h"
#include "tests/catch.h"
#include "tests/engine/scheduler_cases.h"
#include "tests/temp_folder.h"

namespace outrider::testing {
namespace {

using namespace engine;
using enum SlotAction::Kind;
using Status = SlotOutcome::Status;

// Three of these are more than a batch.
constexpr size_t kBulkyItemBytes = size_t{3} << 20U;

class SlotRig : public SchedulerRig {
 public:
  SlotRig(const RigSettings& rig_settings, const test::TempFolder& folder, const ModelIdentity& identity = {})
      : SchedulerRig(rig_settings), keeper(loop, {caches, backend}, {tokenizer, {}, settings.context_tokens}) {
    keeper.use_storage(std::make_shared<SlotStorage>(SlotStorage{folder.path(), identity}));
  }

  std::unique_ptr<PendingSlotAction> start(SlotAction action) {
    return keeper.start(std::move(action), [this] { loop.doorbell().ring(); });
  }

  void advance_until(const std::function<bool()>& is_reached) {
    while (!is_reached()) {
      const bool has_stepped = loop.advance();
      for (const auto& client : clients) client->read();
      if (!has_stepped && !is_reached()) loop.doorbell().wait();
    }
  }

  SlotOutcome finish(const PendingSlotAction& action) {
    advance_until([&] { return action.outcome().has_value(); });
    return *action.outcome();
  }

  SlotOutcome perform(SlotAction action) { return finish(*start(std::move(action))); }

  const Client& complete(Request request, int slot_id = kAnySlot) {
    request.slot_id = slot_id;
    const Client& client = submit(std::move(request));
    run_until_idle();
    check_finished_as_if_alone(*this, client);
    return client;
  }

  SlotKeeper keeper;
};

Request continuation_of(const Client& client) {
  Request request = client.request;
  request.prompt.insert(request.prompt.end(), client.tokens.begin(), client.tokens.end());
  request.prompt.push_back(7);
  return request;
}

Request repeating_request(TokenId token, int prompt_tokens) {
  Request request = plain_request(prompt_tokens, 3);
  std::ranges::fill(request.prompt, token);
  return request;
}

TEST_CASE("a restored sequence is reused at its end and at its prompt's, by a server with other settings") {
  const test::TempFolder folder;
  RigSettings settings{.is_asynchronous = GENERATE(false, true), .is_recurrent = GENERATE(false, true)};
  settings.num_snapshots = 8;
  SlotRig first(settings, folder);
  const Client& client = first.complete(plain_request(200, 70), 1);
  const SlotOutcome saved = first.perform({kSave, 1, "a"});
  CHECK(saved.num_tokens == 269);
  CHECK(saved.num_bytes == std::filesystem::file_size(folder.path() / "a"));

  settings.context_tokens = 900;
  settings.max_sequences = 2;
  SlotRig second(settings, folder);
  const SlotOutcome restored = second.perform({kRestore, 0, "a"});
  CHECK(restored.num_tokens == 269);
  CHECK(second.steps.empty());
  CHECK(second.keeper.list()[0].num_tokens == 269);
  CHECK(second.complete(continuation_of(client)).finish->num_cached_tokens == 269);
  Request parting = plain_request(230, 5);
  std::fill(parting.prompt.begin() + 197, parting.prompt.end(), 3);
  CHECK(second.complete(parting).finish->num_cached_tokens == (settings.is_recurrent ? 194 : 197));
}

TEST_CASE("state that was lost before the save, or means something else now, is computed again by the restore") {
  const test::TempFolder folder;
  const bool is_lost = GENERATE(false, true);
  const RigSettings settings{.is_recurrent = GENERATE(false, true), .num_snapshots = 8};
  SlotRig first(settings, folder);
  const Client& client = first.complete(plain_request(200, 20), 0);
  if (is_lost) first.complete(repeating_request(5, 1020), 1);
  CHECK(first.perform({kSave, 0, "a"}).num_tokens == 219);

  SlotRig second(settings, folder, {.mathematics = {static_cast<unsigned char>(is_lost ? 0 : 1)}});
  CHECK(second.perform({kRestore, 0, "a"}).num_computed_tokens == 219);
  CHECK(second.complete(continuation_of(client)).finish->num_cached_tokens == 219);
}

TEST_CASE("every changed byte and every cut is refused, and evicts nothing") {
  const test::TempFolder folder;
  SlotRig rig({.context_tokens = 64, .num_snapshots = 1}, folder);
  rig.complete(plain_request(5, 2), 0);
  REQUIRE(rig.perform({kSave, 0, "a"}).status == Status::kDone);
  const Client& resident = rig.complete(repeating_request(5, 30), 0);
  const std::string sound = test::read_file(folder.path() / "a");
  std::vector<std::string> damaged{sound + '\0'};
  for (size_t at = 0; at < sound.size(); ++at) {
    damaged.push_back(sound.substr(0, at));
    damaged.emplace_back(sound)[at] ^= 0x10;
  }
  const uint64_t num_evictions = rig.loop.stats().num_evictions;
  for (const std::string& bytes : damaged) {
    folder.write("b", bytes);
    REQUIRE(rig.perform({kRestore, 0, "b"}).status == Status::kRefused);
  }
  CHECK(rig.keeper.list()[0].num_tokens == 32);
  CHECK(rig.loop.stats().num_evictions == num_evictions);
  CHECK(rig.complete(continuation_of(resident)).finish->num_cached_tokens == 32);
}

TEST_CASE("a request takes the room of a restore in progress, which then waits its turn") {
  const test::TempFolder folder;
  const RigSettings settings{.context_tokens = 384, .num_snapshots = 8, .item_bytes = kBulkyItemBytes};
  SlotRig first(settings, folder);
  const Client& client = first.complete(plain_request(200, 5), 0);
  REQUIRE(first.perform({kSave, 0, "a"}).status == Status::kDone);

  SlotRig second(settings, folder);
  const auto restore = second.start({kRestore, 0, "a"});
  second.advance_until([&] { return second.loop.governor().imported() != nullptr; });
  const bool is_crowded = GENERATE(false, true);
  const Client& other = second.submit(repeating_request(5, is_crowded ? 300 : 30));
  CHECK(second.finish(*restore).num_computed_tokens == (is_crowded ? 204 : 0));
  second.run_until_idle();
  check_finished_as_if_alone(second, other);
  CHECK(second.complete(continuation_of(client)).finish->num_cached_tokens == 204);
}

TEST_CASE("an action waits for the slot's request and for no other, and is dropped if its client has left") {
  const test::TempFolder folder;
  SlotRig rig({.is_recurrent = false}, folder);
  Request request = plain_request(10, 600);
  request.slot_id = 2 + rig.settings.max_sequences;
  Client& client = rig.submit(request);
  rig.run_until_idle(&client);
  CHECK(rig.keeper.list()[2].is_busy);
  const auto save = rig.start({kSave, 2, "a"});
  rig.start({kSave, 2, "left"}).reset();
  const auto other = rig.start({kSave, 1, "b"});
  while (!other->outcome()) {
    if (!rig.loop.advance() && !other->outcome()) rig.loop.doorbell().wait();
  }
  CHECK_FALSE(save->outcome());
  CHECK(rig.finish(*save).num_tokens == 609);
  CHECK(rig.perform({kErase, 2}).num_tokens == 609);
  CHECK_FALSE(std::filesystem::exists(folder.path() / "left"));
}

TEST_CASE("a chat stays in its slot, and erasing that keeps only what another slot has too") {
  const test::TempFolder folder;
  SlotRig rig({.is_recurrent = false}, folder);
  const Client& chat = rig.complete(plain_request(100, 5));
  Request sibling = repeating_request(5, 100);
  std::copy_n(chat.request.prompt.begin(), 30, sibling.prompt.begin());
  CHECK(chat.finish->slot_id == 0);
  CHECK(rig.complete(sibling).finish->slot_id == 1);
  CHECK(rig.complete(continuation_of(chat)).finish->slot_id == 0);
  CHECK(rig.complete(repeating_request(6, 10), kNoSlot).finish->slot_id == -1);
  CHECK(rig.perform({kErase, 0}).num_tokens == 110);
  CHECK(rig.complete(chat.request, 0).finish->num_cached_tokens == 30);
  CHECK(rig.complete(sibling, 1).finish->num_cached_tokens == 99);
}

TEST_CASE("actions that a loop will never run are cancelled") {
  const test::TempFolder folder;
  SlotRig rig({}, folder);
  const auto early = rig.start({kErase, 0});
  rig.loop.shut_down(FinishReason::kCancelled, {});
  CHECK(early->outcome()->status == Status::kCancelled);
  CHECK(rig.start({kErase, 0})->outcome()->status == Status::kCancelled);
}

TEST_CASE("a restore that must compute and finds the queue full says when to try again") {
  const test::TempFolder folder;
  const RigSettings settings{.max_sequences = 1, .is_recurrent = false, .max_queued = 0};
  SlotRig first(settings, folder);
  first.complete(plain_request(100, 5), 0);
  REQUIRE(first.perform({kSave, 0, "a"}).status == Status::kDone);

  SlotRig second(settings, folder, {.mathematics = {1}});
  Request unread = repeating_request(5, 10);
  unread.max_new_tokens = 600;
  unread.slot_id = kNoSlot;
  const auto generation = second.loop.submit(unread, {});
  const SlotOutcome outcome = second.perform({kRestore, 0, "a"});
  CHECK((outcome.status == Status::kCancelled && outcome.retry_after_seconds >= 1));
}

TEST_CASE("an action in which the device fails gives that as its cause") {
  const test::TempFolder folder;
  const RigSettings settings{.is_recurrent = false};
  SlotRig first(settings, folder);
  first.complete(plain_request(100, 5), 0);
  REQUIRE(first.perform({kSave, 0, "a"}).status == Status::kDone);
  SlotRig second(settings, folder, {.mathematics = {1}});
  first.backend.fails_downloads = true;
  second.backend.num_steps_before_failure = 0;

  const bool saves = GENERATE(false, true);
  SlotRig& rig = saves ? first : second;
  const auto action = rig.start({saves ? kSave : kRestore, 0, "a"});
  std::string failure;
  try {
    rig.finish(*action);
  } catch (const kernels::BackendError& error) {
    rig.loop.shut_down(FinishReason::kError, failure = error.what());
  }
  while (!action->outcome()) std::this_thread::yield();
  CHECK(action->outcome()->status == Status::kFailed);
  CHECK(action->outcome()->cause == failure);
}

void add_random_shift(Dice& dice, Request& request, int context_tokens) {
  request.shifts_context = true;
  request.max_new_tokens = context_tokens - static_cast<int>(request.prompt.size()) + dice.between(0, 90);
  request.num_kept_tokens = dice.one_in(4) ? -1 : dice.between(0, context_tokens);
  request.num_discarded_tokens = dice.one_in(2) ? 0 : dice.between(1, context_tokens);
}

TEST_CASE("among shifts, saves, restores and erasures, every request gets the tokens that it would get alone") {
  const test::TempFolder folder;
  int num_shifted = 0;
  int num_restored = 0;
  for (int seed = 0; seed < 40; ++seed) {
    CAPTURE(seed);
    Dice dice(seed);
    RigSettings settings = random_settings(dice, dice.one_in(2));
    settings.context_tokens = dice.between(80, 200);
    settings.is_recurrent = dice.one_in(2);
    settings.num_snapshots = dice.between(1, 6);
    if (dice.one_in(2)) add_random_drafting(dice, settings, dice.one_in(2));
    SlotRig rig(settings, folder);
    const std::string filename = std::to_string(seed);
    for (int turn = 0; turn < 14; ++turn) {
      const bool repeats = turn > 0 && dice.one_in(2);
      Request request =
          repeats ? rig.clients[dice.between(0, turn - 1)]->request : random_request(dice, settings.context_tokens);
      if (dice.one_in(4)) add_random_shift(dice, request, settings.context_tokens);
      request.slot_id = dice.between(-1, 3);
      rig.submit(request);
      const auto kind = turn == 0 ? kSave : static_cast<SlotAction::Kind>(dice.between(0, 2));
      const SlotOutcome outcome = rig.perform({kind, dice.between(0, 3), filename});
      REQUIRE(outcome.cause == "");
      if (kind == kRestore && outcome.num_tokens > outcome.num_computed_tokens) ++num_restored;
    }
    rig.run_until_idle();
    REQUIRE_NOTHROW(check_every_client(rig));
    CHECK(rig.loop.governor().num_held_pages() == 0);
    rig.loop.governor().cache().clear();
    CHECK(rig.caches.pages.num_used() + rig.caches.snapshots.num_used() == 0);
    for (const auto& client : rig.clients) num_shifted += client->finish->was_shifted ? 1 : 0;
  }
  CHECK(num_shifted > 50);
  CHECK(num_restored > 20);
}

}  // namespace
}  // namespace outrider::testing
