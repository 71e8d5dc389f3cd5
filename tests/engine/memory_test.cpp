#include <map>
#include <random>

#include "engine/cache/item_pool.h"
#include "engine/memory/plan.h"
#include "tests/catch.h"
#include "tests/engine/fake_gpu.h"

namespace outrider::testing {
namespace {

using namespace engine;

constexpr size_t kMebibyte = size_t{1} << 20U;

std::map<std::string, size_t> bytes_by_purpose(const Ledger& ledger) {
  std::map<std::string, size_t> result;
  for (const MemoryUse& use : ledger.entries()) {
    if (use.num_bytes > 0) result[use.purpose] += use.num_bytes;
  }
  return result;
}

TEST_CASE("the ledger equals the memory that buffers hold, as they come, change and go") {
  FakeGpu backend;
  Ledger ledger;
  std::mt19937 random(1);
  std::vector<std::unique_ptr<Buffer>> buffers(6);
  std::vector<size_t> granules(buffers.size());
  const auto purpose_of = [](size_t i) { return i % 2 == 0 ? Purpose::kWeights : Purpose::kKvCache; };
  for (int turn = 0; turn < 500; ++turn) {
    const size_t i = random() % buffers.size();
    if (!buffers[i]) {
      buffers[i] = std::make_unique<Buffer>(backend, ledger, purpose_of(i), 19 * kMebibyte);
      granules[i] = 10;
    } else if (random() % 3 == 0) {
      buffers[i].reset();
      granules[i] = 0;
    } else {
      const size_t mebibytes = random() % 25;
      buffers[i]->resize(mebibytes * kMebibyte);
      granules[i] = std::min<size_t>((mebibytes + 1) / 2, 10);
    }
    std::map<std::string, size_t> expected;
    for (size_t j = 0; j < buffers.size(); ++j) {
      if (granules[j] > 0) expected[std::string(purpose_name(purpose_of(j)))] += granules[j] * 2 * kMebibyte;
    }
    REQUIRE(bytes_by_purpose(ledger) == expected);
  }
  buffers.clear();
  CHECK(bytes_by_purpose(ledger).empty());
}

TEST_CASE("a pool hands out its lowest free item, backed, and grows in large steps") {
  constexpr int kItems = 100;
  constexpr size_t kItemBytes = 3 * kMebibyte;
  FakeGpu backend;
  Ledger ledger;
  ItemPool pool({kItems, 3, kMebibyte}, Purpose::kKvCache, backend, ledger);
  CHECK(pool.view(2).base - pool.view(0).base == 2 * kMebibyte);
  CHECK(pool.view(2).stride_bytes == kItemBytes);
  std::vector<int> references(kItems);
  std::mt19937 random(2);
  size_t backed_bytes = 0;
  for (int turn = 0; turn < 3000; ++turn) {
    const int item = static_cast<int>(random() % kItems);
    const auto lowest_free = std::ranges::find(references, 0);
    if (random() % 3 == 0 && lowest_free != references.end()) {
      const int allocated = pool.allocate();
      REQUIRE(allocated == lowest_free - references.begin());
      REQUIRE(bytes_by_purpose(ledger)["kv_cache"] >= (allocated + 1) * kItemBytes);
      *lowest_free = 1;
    } else if (references[item] == 0) {
      REQUIRE_THROWS(pool.release(item));
    } else if (random() % 3 == 0) {
      pool.share(item);
      ++references[item];
    } else {
      pool.release(item);
      --references[item];
    }
    REQUIRE(pool.num_free() == std::ranges::count(references, 0));
    const size_t now_bytes = bytes_by_purpose(ledger)["kv_cache"];
    REQUIRE((now_bytes == backed_bytes || now_bytes >= std::min(backed_bytes + kPoolGrowthBytes, kItems * kItemBytes)));
    backed_bytes = now_bytes;
  }
  CHECK(backed_bytes == kItems * kItemBytes);
}

TEST_CASE("a pool that can hold some items does not grow while they are taken") {
  FakeGpu backend;
  Ledger ledger;
  ItemPool pool({1000, 1, 4 * kMebibyte}, Purpose::kKvCache, backend, ledger);
  REQUIRE(pool.can_hold(40));
  for (int i = 0; i < 40; ++i) CHECK(pool.allocate() == i);
  CHECK(bytes_by_purpose(ledger)["kv_cache"] == 160 * kMebibyte);
}

}  // namespace
}  // namespace outrider::testing
