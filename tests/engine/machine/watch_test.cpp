#include <atomic>
#include <chrono>
#include <thread>

#include "engine/machine/memory_watch.h"
#include "engine/machine/shortage.h"
#include "tests/catch.h"
#include "tests/engine/machine/system_tree.h"

namespace outrider::test {
namespace {

using engine::ShortageDetector;

// Of 64 GiB, so the reserve is 2 GiB, or 4 in a unified pool.
engine::HostMemory reading(size_t available_mib, size_t own_mib = 0, double stall_percent = 0) {
  return {{{"MemAvailable", 64 * kGiB, available_mib * kMiB}}, own_mib * kMiB, stall_percent};
}

TEST_CASE("a shortage begins below half of the reserve, and ends after a calm spell above three quarters") {
  ShortageDetector detector({}, {"host"});
  CHECK_FALSE(detector.update(reading(40000)));
  CHECK_FALSE(detector.update(reading(1024)));
  CHECK(detector.update(reading(1023)));
  for (int i = 0; i < 100; ++i) CHECK(detector.update(reading(i % 2 == 0 ? 40000 : 1535)));
  for (int i = 1; i < ShortageDetector::kCalmReadings; ++i) CHECK(detector.update(reading(1536)));
  CHECK_FALSE(detector.update(reading(1536)));
}

TEST_CASE("our own growth to the whole budget is no shortage, even while the kernel reclaims for it") {
  ShortageDetector host({}, {"host"});
  ShortageDetector unified({}, {"unified"});
  for (size_t own_mib = 0; own_mib <= 40960; own_mib += 1024) {
    CHECK_FALSE(host.update(reading(40960 + 2048 - own_mib, own_mib, 50)));
    CHECK_FALSE(unified.update(reading(40960 + 4096 - own_mib, 0, 50)));  // CUDA's memory is not resident
  }
}

TEST_CASE("stalls count only once others have made memory scarce") {
  ShortageDetector detector({}, {"host"});
  CHECK_FALSE(detector.update(reading(40000, 0, 90)));
  CHECK_FALSE(detector.update(reading(20000, 0, 90)));
  CHECK_FALSE(detector.update(reading(3000, 0, 9)));
  CHECK(detector.update(reading(3000, 0, 10)));
  for (int i = 0; i < 100; ++i) CHECK(detector.update(reading(3000, 0, 5)));
  for (int i = 1; i < ShortageDetector::kCalmReadings; ++i) detector.update(reading(3000, 0, 4));
  CHECK_FALSE(detector.update(reading(3000, 0, 4)));
}

TEST_CASE("a full cgroup is a shortage on an empty host, and its stalls are read") {
  const SystemTree tree;
  tree.set_memory(64 * kGiB, 60 * kGiB);
  tree.write("proc/self/cgroup", "0::/\n");
  tree.write("proc/pressure/memory", "some avg10=1.50 avg60=9.00 avg300=9.00 total=9\nfull avg10=0.25 total=9\n");
  CHECK(engine::read_host_memory(tree.path()).stall_percent == 1.5);
  tree.set_number("sys/fs/cgroup/memory.max", 8 * kGiB);
  tree.set_number("sys/fs/cgroup/memory.current", 8 * kGiB - 256 * kMiB);
  tree.write("sys/fs/cgroup/memory.pressure", "some avg10=7.25 avg60=0.00 avg300=0.00 total=9\n");
  CHECK(engine::read_host_memory(tree.path()).stall_percent == 7.25);
  ShortageDetector detector({}, {"host"});
  CHECK_FALSE(detector.update(engine::read_host_memory(tree.path())));
  tree.set_number("sys/fs/cgroup/memory.current", 8 * kGiB - 100 * kMiB);
  CHECK(detector.update(engine::read_host_memory(tree.path())));
}

TEST_CASE("the watch reports each change once") {
  const SystemTree tree;
  tree.set_memory(64 * kGiB, 40 * kGiB);
  std::vector<bool> changes;
  std::atomic<int> num_changes = 0;
  const auto wait_for_change = [&](int count) {
    const auto deadline = std::chrono::steady_clock::now() + std::chrono::minutes(2);
    while (num_changes < count && std::chrono::steady_clock::now() < deadline) {
      std::this_thread::sleep_for(std::chrono::milliseconds(10));
    }
  };
  {
    const engine::MemoryWatch watch(tree.settings().memory, {"host"}, [&](bool is_short) {
      changes.push_back(is_short);
      ++num_changes;
    });
    tree.set_memory(64 * kGiB, 100 * kMiB);
    wait_for_change(1);
    tree.set_memory(64 * kGiB, 40 * kGiB);
    wait_for_change(2);
  }
  CHECK(changes == std::vector{true, false});
}

TEST_CASE("resident memory grows with what is written") {
  const size_t before = engine::resident_bytes();
  const std::string written(64 * kMiB, 'x');
  CHECK(engine::resident_bytes() > before + 48 * kMiB);
  CHECK(written.find('y') == std::string::npos);
}

}  // namespace
}  // namespace outrider::test
