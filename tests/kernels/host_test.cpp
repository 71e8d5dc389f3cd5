#include <algorithm>
#include <atomic>

#include "kernels/backends.h"
#include "kernels/host/cores.h"
#include "kernels/host/thread_pool.h"
#include "tests/catch.h"
#include "tests/temp_folder.h"

namespace outrider::kernels {
namespace {

TEST_CASE("a pool runs each task once, loop after loop") {
  ThreadPool pool(4);
  std::vector<int> counts;
  bool all_once = true;
  for (int loop = 0; loop < 2000; ++loop) {
    counts.assign(loop % 23, 0);
    pool.for_each(loop % 23, [&](int task) { ++counts[task]; });
    all_once = all_once && std::ranges::count(counts, 1) == loop % 23;
  }
  CHECK(all_once);
}

TEST_CASE("a pool's threads run at the same time, and a task's exception reaches the caller") {
  ThreadPool pool(3);
  std::atomic<int> num_arrived = 0;
  const auto meet = [&](int task) {
    ++num_arrived;
    while (num_arrived < 3) std::this_thread::yield();
    if (task == 2) throw BackendError("task 2");
  };
  CHECK_THROWS_WITH(pool.for_each(3, meet), "task 2");
  CHECK_NOTHROW(pool.for_each(2, meet));
}

TEST_CASE("siblings are one core, and little cores do not count beside big ones") {
  const auto count = [](const std::vector<int>& capacities, const std::vector<int>& allowed) {
    const test::TempFolder folder;
    for (size_t i = 0; i < capacities.size(); ++i) {
      folder.write("cpu" + std::to_string(i) + "/cpu_capacity", std::to_string(capacities[i]) + "\n");
    }
    return count_fast_cores(allowed, folder.path());
  };
  CHECK(count({414, 414, 1024, 1000}, {0, 1, 2, 3}) == 2);
  CHECK(count({414, 414, 1024, 1000}, {0, 1}) == 2);
  CHECK(count({718, 997, 731, 1024}, {0, 1, 2, 3}) == 4);
  CHECK(count({}, {0, 1, 5}) == 3);

  const test::TempFolder folder;
  for (const std::string name : {"cpu0", "cpu2"}) folder.write(name + "/topology/thread_siblings_list", "0,2\n");
  CHECK(count_fast_cores(std::vector{0, 1, 2}, folder.path()) == 2);
}

TEST_CASE("a region keeps its address and contents as it grows, and regrown memory is zero") {
  const auto backend = make_cpu_backend(1);
  const auto region = backend->reserve(3 * kRegionGranuleBytes);
  std::byte* data = region->data();
  region->resize(1);
  data[kRegionGranuleBytes - 1] = std::byte{1};
  region->resize(2 * kRegionGranuleBytes);
  data[kRegionGranuleBytes] = std::byte{2};
  region->resize(kRegionGranuleBytes);
  region->resize(3 * kRegionGranuleBytes);
  CHECK(region->data() == data);
  CHECK(data[kRegionGranuleBytes - 1] == std::byte{1});
  CHECK(data[kRegionGranuleBytes] == std::byte{0});
  CHECK_THROWS_AS(region->resize(3 * kRegionGranuleBytes + 1), BackendError);
}

TEST_CASE("the CPU backend names the shape that it cannot run") {
  const auto backend = make_cpu_backend(1);
  CHECK_THROWS_WITH(backend->matrix_bytes({{{DType::kQ4_K, 8}}, 96}), ContainsSubstring("multiple of 256"));
  CHECK_THROWS_WITH(backend->kv_page_bytes({4, 2, 20}), ContainsSubstring("head size 20"));
  CHECK_THROWS_WITH(backend->kv_page_bytes({4, 3, 64}), ContainsSubstring("KV heads"));
  CHECK_THROWS_WITH(backend->kv_page_bytes({4, 2, 1024}), ContainsSubstring("up to 512"));
  CHECK_THROWS_WITH(backend->delta_state_bytes({2, 2, 128, 9}), ContainsSubstring("8 convolution taps"));
  CHECK_THROWS_WITH(make_cpu_backend(1, "abacus"), ContainsSubstring("'abacus'"));
}

}  // namespace
}  // namespace outrider::kernels
