#include "engine/machine/pools.h"

#include "tests/catch.h"
#include "tests/engine/machine/system_tree.h"

namespace outrider::test {
namespace {

using engine::GpuCheck;
using engine::Pool;

const kernels::GpuFacts kH100{0, "H100", 90, 132, 2048, false, 80 * kGiB, 79 * kGiB};
// As CUDA reports it, the free memory leaves out the page cache.
const kernels::GpuFacts kGb10{0, "GB10", 121, 48, 1536, true, 120 * kGiB, 3 * kGiB};

std::vector<Pool> pools_of(const config::EngineSettings& settings, const std::optional<kernels::GpuFacts>& gpu = {}) {
  return engine::make_pools(settings.memory, engine::read_host_memory(settings.memory.system_root), gpu);
}

void set_version_2_group(const SystemTree& tree, const std::string& group) {
  tree.write("proc/self/cgroup", "0::" + group + "\n");
  tree.write("proc/self/mountinfo",
             "22 28 0:21 / /sys rw,nosuid shared:7 - sysfs sysfs rw\n"
             "35 22 0:30 / /sys/fs/cgroup rw,nosuid shared:9 - cgroup2 cgroup2 rw,nsdelegate,memory_recursiveprot\n");
}

TEST_CASE("the host's budget is MemAvailable and what we hold, less the reserve") {
  const SystemTree tree;
  tree.set_memory(64 * kGiB, 40 * kGiB);
  tree.write("proc/self/status",
             "Name:\toutrider\n" + kilobytes_line("RssAnon", kGiB) + kilobytes_line("RssFile", kGiB));
  config::EngineSettings settings = tree.settings();
  const engine::Machine machine = engine::describe_machine(settings, GpuCheck::kRun);
  REQUIRE(machine.pools.size() == 1);
  const Pool& pool = machine.pools[0];
  CHECK((pool.name == "host" && pool.limited_by == "MemAvailable" && !machine.gpu && machine.no_gpu_cause.empty()));
  CHECK(pool.total_bytes == 64 * kGiB);
  CHECK(pool.reserve_bytes == 2 * kGiB);
  CHECK(pool.budget_bytes == 39 * kGiB);
  settings.memory.reserve_bytes = 50 * kGiB;
  CHECK(pools_of(settings)[0].budget_bytes == 0);
}

TEST_CASE("without MemAvailable, free memory and the page cache count") {
  const SystemTree tree;
  CHECK_THROWS_WITH(pools_of(tree.settings()), ContainsSubstring("proc/meminfo"));
  tree.write("proc/meminfo", kilobytes_line("MemTotal", 32 * kGiB) + kilobytes_line("MemFree", 4 * kGiB) +
                                 kilobytes_line("Active(file)", 2 * kGiB) + kilobytes_line("Inactive(file)", kGiB));
  CHECK(pools_of(tree.settings())[0].budget_bytes == 6 * kGiB);
}

TEST_CASE("a discrete card has a pool of its own, and an integrated one shares the host's") {
  const SystemTree tree;
  tree.set_memory(120 * kGiB, 52 * kGiB);
  const std::vector<Pool> discrete = pools_of(tree.settings(), kH100);
  REQUIRE(discrete.size() == 2);
  CHECK((discrete[0].name == "host" && discrete[1].name == "cuda:0"));
  CHECK(discrete[1].budget_bytes == 78 * kGiB);

  const std::vector<Pool> unified = pools_of(tree.settings(), kGb10);
  REQUIRE(unified.size() == 1);
  CHECK(unified[0].name == "unified");
  CHECK(unified[0].budget_bytes == 52 * kGiB - 120 * kGiB / 16);
}

TEST_CASE("a GH200's memory is not the host's, though Linux counts it") {
  const SystemTree tree;
  tree.set_memory(576 * kGiB, 500 * kGiB);
  tree.write("sys/devices/system/node/node0/cpulist", "0-71\n");
  tree.write("sys/devices/system/node/node0/meminfo", kilobytes_line("Node 0 MemTotal", 480 * kGiB));
  tree.write("sys/devices/system/node/node1/cpulist", "\n");
  tree.write("sys/devices/system/node/node1/meminfo", kilobytes_line("Node 1 MemTotal", 96 * kGiB) +
                                                          kilobytes_line("Node 1 MemFree", 90 * kGiB) +
                                                          kilobytes_line("Node 1 Inactive(file)", 4 * kGiB));
  tree.write("sys/devices/system/node/online", "0-1\n");
  CHECK(pools_of(tree.settings())[0].total_bytes == 576 * kGiB);  // without the driver, it is some other memory
  tree.write("proc/driver/nvidia/version", "");
  const std::vector<Pool> pools = pools_of(tree.settings(), kH100);
  REQUIRE(pools.size() == 2);
  CHECK(pools[0].total_bytes == 480 * kGiB);
  CHECK(pools[0].budget_bytes == 402 * kGiB);
}

TEST_CASE("version 2 cgroups") {
  const SystemTree tree;
  tree.set_memory(128 * kGiB, 100 * kGiB);
  const std::string slice = "sys/fs/cgroup/system.slice/";
  const std::string unit = slice + "outrider.service/";
  set_version_2_group(tree, "/system.slice/outrider.service");
  tree.write(slice + "memory.max", "max\n");
  tree.write(unit + "memory.high", "max\n");
  tree.set_number(unit + "memory.max", 32 * kGiB);
  tree.set_number(unit + "memory.swap.max", 32 * kGiB);
  tree.set_number(unit + "memory.current", 30 * kGiB);
  // 1 GiB is anonymous and 2 are tmpfs; the rest can be reclaimed.
  tree.write(unit + "memory.stat",
             "anon 1073741824\nfile 30064771072\nshmem 2147483648\ninactive_file 21474836480\n"
             "active_file 6442450944\nslab_reclaimable 1073741824\n");

  SECTION("a unit's MemoryMax=, where page cache is not used and swap is not free") {
    const Pool pool = pools_of(tree.settings())[0];
    CHECK(pool.limited_by == "the cgroup's limit");
    CHECK(pool.total_bytes == 32 * kGiB);
    CHECK(pool.budget_bytes == 28 * kGiB);
  }
  SECTION("it bounds a unified pool, though the kernel would not, and no discrete card") {
    CHECK(pools_of(tree.settings(), kGb10)[0].budget_bytes == 27 * kGiB);
    CHECK(pools_of(tree.settings(), kH100)[1].budget_bytes == 78 * kGiB);
  }
  SECTION("MemoryHigh=") {
    tree.set_number(unit + "memory.high", 16 * kGiB);
    CHECK(pools_of(tree.settings())[0].budget_bytes == 12 * kGiB + 512 * kMiB);
  }
  SECTION("a slice that other units have nearly filled") {
    tree.set_number(slice + "memory.max", 64 * kGiB);
    tree.set_number(slice + "memory.current", 60 * kGiB);
    CHECK(pools_of(tree.settings())[0].budget_bytes == 2 * kGiB);
  }
  SECTION("a host with less than the limit") {
    tree.set_memory(128 * kGiB, 10 * kGiB);
    CHECK(pools_of(tree.settings())[0].budget_bytes == 6 * kGiB);
  }
  SECTION("a container with a namespace") {
    set_version_2_group(tree, "/");
    tree.set_number("sys/fs/cgroup/memory.max", 8 * kGiB);
    CHECK(pools_of(tree.settings())[0].budget_bytes == 8 * kGiB - 256 * kMiB);
  }
  SECTION("a mount that starts at an ancestor, whose name is escaped") {
    tree.write("proc/self/cgroup", "0::/machine.slice/a\\x2db.scope/system.slice/outrider.service\n");
    tree.write("proc/self/mountinfo",
               "9 8 0:30 /machine.slice/a\\134x2db.scope /sys/fs/cgroup ro - cgroup2 cgroup rw\n");
    CHECK(pools_of(tree.settings())[0].budget_bytes == 28 * kGiB);
  }
}

TEST_CASE("version 1 cgroups") {
  const SystemTree tree;
  tree.set_memory(128 * kGiB, 100 * kGiB);
  const std::string group = "sys/fs/cgroup/memory/";
  tree.write("proc/self/cgroup", "5:cpu,cpuacct:/other\n4:memory:/docker/ab12\n0::/\n");
  tree.write("proc/self/mountinfo",
             "37 36 0:33 /other /sys/fs/cgroup/cpu ro - cgroup cgroup rw,cpu,cpuacct\n"
             "40 36 0:36 /docker/ab12 /sys/fs/cgroup/memory ro master:17 - cgroup cgroup rw,memory\n"
             "46 36 0:42 / /sys/fs/cgroup/unified rw - cgroup2 cgroup2 rw\n");
  tree.write(group + "memory.limit_in_bytes", "9223372036854771712\n");
  tree.set_number(group + "memory.usage_in_bytes", 7 * kGiB);
  const std::string cache = "total_inactive_file 4294967296\ntotal_active_file 2147483648\n";
  tree.write(group + "memory.stat", "hierarchical_memory_limit 9223372036854771712\n" + cache);

  SECTION("no limit") { CHECK(pools_of(tree.settings())[0].limited_by == "MemAvailable"); }
  SECTION("a container's") {
    tree.set_number(group + "memory.limit_in_bytes", 32 * kGiB);
    CHECK(pools_of(tree.settings())[0].budget_bytes == 30 * kGiB);
  }
  SECTION("that of a pod, which the container cannot see") {
    tree.write(group + "memory.stat", "hierarchical_memory_limit 34359738368\n" + cache);
    CHECK(pools_of(tree.settings())[0].budget_bytes == 30 * kGiB);
  }
}

TEST_CASE("--memory-limit only lowers budgets") {
  const SystemTree tree;
  tree.set_memory(64 * kGiB, 42 * kGiB);
  config::EngineSettings settings = tree.settings();
  const auto budgets = [&](std::vector<config::MemoryLimit> limits, const std::optional<kernels::GpuFacts>& gpu) {
    settings.memory.limits = std::move(limits);
    std::vector<size_t> gibibytes;
    for (const Pool& pool : pools_of(settings, gpu)) gibibytes.push_back(pool.budget_bytes / kGiB);
    return gibibytes;
  };
  CHECK(budgets({{"", 50 * kGiB}}, kH100) == std::vector<size_t>{40, 50});
  CHECK(budgets({{"host", kGiB}, {"cuda:0", 2 * kGiB}, {"cuda:1", 0}}, kH100) == std::vector<size_t>{1, 2});
  CHECK(budgets({{"unified", 3 * kGiB}}, kGb10) == std::vector<size_t>{3});
  CHECK(budgets({{"unified", 3 * kGiB}, {"cuda:0", 0}}, {}) == std::vector<size_t>{3});
  CHECK_THROWS_WITH(budgets({{"unified", kGiB}}, kH100), ContainsSubstring("host and cuda:0"));
  CHECK_THROWS_WITH(budgets({{"cuda:0", kGiB}}, kGb10), ContainsSubstring("unified=SIZE"));
}

TEST_CASE("--assume-device") {
  const SystemTree tree;
  tree.set_memory(64 * kGiB, 44 * kGiB);
  config::EngineSettings settings = tree.settings();
  settings.num_gpu_layers = 99;

  SECTION("plans for a unified machine, whatever this one has") {
    settings.memory.assumed_device = {true, 128 * kGiB};
    const engine::Machine machine = engine::describe_machine(settings, GpuCheck::kAsk);
    REQUIRE(machine.pools.size() == 1);
    CHECK((machine.gpu.value().is_integrated && machine.pools[0].name == "unified"));
    CHECK(machine.pools[0].budget_bytes == 120 * kGiB);
  }
  SECTION("plans for a card in this host") {
    settings.memory.assumed_device = {false, 64 * kGiB};
    const engine::Machine machine = engine::describe_machine(settings, GpuCheck::kAsk);
    REQUIRE(machine.pools.size() == 2);
    CHECK(machine.pools[0].budget_bytes == 42 * kGiB);
    CHECK(machine.pools[1].budget_bytes == 63 * kGiB);
    CHECK(machine.pools[1].limited_by == "--assume-device");
  }
  SECTION("makes one pool of a real card and its host, no larger than either") {
    settings.memory.assumed_device = {true, 32 * kGiB};
    REQUIRE(pools_of(settings, kH100).size() == 1);
    CHECK(pools_of(settings, kH100)[0].budget_bytes == 30 * kGiB);
    kernels::GpuFacts busy = kH100;
    busy.free_bytes = 11 * kGiB;
    CHECK(pools_of(settings, busy)[0].budget_bytes == 10 * kGiB);
    settings.memory.assumed_device = {true, 128 * kGiB};
    CHECK(pools_of(settings, kH100)[0].budget_bytes == 40 * kGiB);
  }
}

}  // namespace
}  // namespace outrider::test
