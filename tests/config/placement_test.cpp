#include "tests/catch.h"
#include "tests/config/parsed.h"

namespace outrider::config {
namespace {

constexpr size_t kGibibyte = kMebibyte << 10U;

TEST_CASE("flags that come down to one GPU choose it") {
  const auto [line, index] = GENERATE(table<std::string, int>({
      {"", 0},
      {"-dev CUDA2", 2},
      {"-dev cuda:2 -mg 1", 2},
      {"-mg 1", 1},
      {"-ts 0,0,1", 2},
      {"-ts 0/0", 0},
      {"-dev CUDA3,CUDA5 -ts 0,1", 5},
      {"-dev CUDA3,CUDA5 -sm none -mg 1", 5},
      {"-sm none -ts 1,1", 0},
  }));
  const Parsed parsed(line);
  CHECK(parsed.error.empty());
  CHECK(parsed.engine.gpu_index == index);
}

TEST_CASE("no device means the CPU, whatever -ngl says") {
  CHECK(Parsed("-dev none -ngl 99").engine.num_gpu_layers == 0);
  CHECK(Parsed("-ngl 99 -sm none -mg -1").engine.num_gpu_layers == 0);
  CHECK(Parsed("-ngl 999 -dev none -dev CUDA0").engine.num_gpu_layers == 999);
}

TEST_CASE("the flags for experts give a number of first layers") {
  const auto [line, num_layers] = GENERATE(table<std::string, int>({
      {"", 0},
      {"-ncmoe 30 --n-cpu-moe 12", 12},
      {"--cpu-moe", kMaxCount},
      {"-ot exps=CPU", kMaxCount},
      {"-ot .ffn_.*_exps.=CPU", kMaxCount},
      {R"(-ot \.ffn_(up|down|gate|gate_up)_(ch|)exps=CPU)", kMaxCount},
      {R"(-ot blk\.([0-9]|1[0-4])\.ffn_.*_exps\.=CPU)", 15},
      {R"(-ot blk\.1\..*exps=CPU,blk\.0\..*exps=CPU -ot blk\.2\..*exps=CPU)", 3},
      {R"(-ot blk\.4\..*exps=CPU -ncmoe 4)", 5},
      {"-ot per_layer_token_embd=CPU", 0},
  }));
  const Parsed parsed(line);
  CHECK(parsed.error.empty());
  CHECK(parsed.engine.num_cpu_expert_layers == num_layers);
}

TEST_CASE("sizes have binary and decimal units") {
  const auto [text, num_bytes] = GENERATE(table<std::string, size_t>({
      {"24G", 24 * kGibibyte},
      {"1.5GiB", 1536 * kMebibyte},
      {"'2 gi'", 2 * kGibibyte},
      {"512m", 512 * kMebibyte},
      {"24GB", 24'000'000'000},
      {"1T", 1024 * kGibibyte},
      {"64K", 65536},
      {"123456789012", 123456789012},
  }));
  const Parsed parsed("--memory-limit " + text);
  REQUIRE(parsed.engine.memory.limits.size() == 1);
  CHECK(parsed.engine.memory.limits[0].pool.empty());
  CHECK(parsed.engine.memory.limits[0].num_bytes == num_bytes);
}

TEST_CASE("the memory flags reach their fields") {
  const Parsed parsed(
      "--memory-limit host=1G,CUDA:1=2G --memory-limit host=3G --assume-device Unified:120G --fit off -fitt 100,2G "
      "-mg 1 --ctx-checkpoints 0 -cram 8192 --system-root /host --gpu-wait 0 --max-queue 3");
  REQUIRE(parsed.error.empty());
  const MemorySettings& memory = parsed.engine.memory;
  REQUIRE(memory.limits.size() == 2);
  CHECK((memory.limits[0].pool == "cuda:1" && memory.limits[0].num_bytes == 2 * kGibibyte));
  CHECK((memory.limits[1].pool == "host" && memory.limits[1].num_bytes == 3 * kGibibyte));
  CHECK((memory.assumed_device.value().is_unified && memory.assumed_device->num_bytes == 120 * kGibibyte));
  CHECK_FALSE(memory.fit);
  CHECK(memory.reserve_bytes == 2 * kGibibyte);
  CHECK(memory.snapshots_per_sequence == 0);
  CHECK(memory.max_snapshot_bytes == 8 * kGibibyte);
  CHECK(memory.system_root == "/host");
  CHECK(parsed.engine.gpu_wait_seconds == 0);
  CHECK(parsed.engine.max_queued == 3);
  CHECK(Parsed("-cram -1").engine.memory.max_snapshot_bytes == SIZE_MAX);
  CHECK(Parsed("-fitt 100 -mg 1").engine.memory.reserve_bytes == 100 * kMebibyte);
  CHECK_FALSE(Parsed("--assume-device discrete:24G").engine.memory.assumed_device.value().is_unified);
  CHECK(Parsed("--kv-unified-per-slot 1000 -np 3").engine.context_tokens == 3000);
  CHECK(Parsed("--kv-unified-per-slot 1000 -c 50").engine.context_tokens == 50);
}

TEST_CASE("a placement or a size that cannot be had is refused") {
  const auto [line, cause] = GENERATE(table<std::string, std::string>({
      {"-dev CUDA0,CUDA1", "-dev is not supported with several GPUs"},
      {"-ts 3,1", "-ts is not supported with several GPUs"},
      {"-sm row", "-sm row is not supported"},
      {"-dev Vulkan0", "-dev takes none, or a GPU such as CUDA0"},
      {"-dev CUDA0 -ts 0,1", "-ts gives the model to a GPU that -dev does not list"},
      {"-dev CUDA0 -sm none -mg 1", "-mg takes a whole number from 0 to 0"},
      {"-ot .ffn_(up|down)_exps.=CPU", "-ot is not supported"},
      {R"(-ot blk\.[6-9]\..*exps=CPU)", "-ot is not supported"},
      {"-ot ffn_.*=CPU", "-ot is not supported"},
      {"-ot exps|token_embd=CPU", "-ot is not supported"},
      {"-ot exps=CUDA1", "-ot is not supported"},
      {"-ot exps", "-ot takes PATTERN=CPU"},
      {"-ot (=CPU", "-ot takes a regular expression"},
      {"-ot (.*)*(.*)*[XY]=CPU", "-ot has a pattern that takes too long"},
      {"--memory-limit 0", "--memory-limit takes a size above 0"},
      {"--memory-limit -1G", "--memory-limit takes a size such as"},
      {"--memory-limit 1,5G", "--memory-limit is ambiguous"},
      {"--memory-limit 80%", "--memory-limit takes a size such as"},
      {"--memory-limit 99999999999T", "--memory-limit takes a size such as"},
      {"--memory-limit gpu=1G", "--memory-limit takes the pool host, unified or cuda:N"},
      {"--assume-device 24G", "--assume-device takes unified:SIZE or discrete:SIZE"},
  }));
  CHECK_THAT(Parsed(line).error, ContainsSubstring(cause));
}

}  // namespace
}  // namespace outrider::config
