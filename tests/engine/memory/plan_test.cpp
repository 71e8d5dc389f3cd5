// Planning, fitting and loading within a budget.
#include <map>
#include <random>
#include <regex>

#include "engine/forecast.h"
#include "engine/loaded_model.h"
#include "engine/memory/footprint.h"
#include "tests/catch.h"
#include "tests/engine/fake_gpu.h"
#include "tests/engine/fake_hardware.h"
#include "tests/engine/toy_model.h"

namespace outrider::testing {
namespace {

using namespace engine;

constexpr size_t kMiB = size_t{1} << 20U;

// Its matrices are described as far larger than its tensors are, so that layers count. It can only be planned for.
struct LargeToy {
  explicit LargeToy(const std::string& family) : file(family) {
    file.set(".context_length", int64_t{1} << 20U);
    model = describe_model(file);
    for (MatrixSource& matrix : model.matrices) {
      for (kernels::MatrixPart& part : matrix.spec.parts) part.num_outputs <<= 12U;
    }
  }

  [[nodiscard]] Fit fit(const config::EngineSettings& settings, const FakeMachine& machine) const {
    return fit_model(file, model, {}, settings, machine(settings));
  }

  // Of the GPU's pool, or of the only one.
  [[nodiscard]] size_t needed_bytes(const config::EngineSettings& settings, const FakeMachine& machine = {}) const {
    return footprint_of(fit(settings, machine).plan, machine(settings).machine).back().planned_bytes;
  }

  ToyModel file;
  ModelDescription model;
};

bool is_within_budgets(const Plan& plan, const Machine& machine) {
  return std::ranges::all_of(footprint_of(plan, machine),
                             [](const PoolForecast& pool) { return pool.planned_bytes <= pool.pool.budget_bytes; });
}

// The settings with the first remedy that a refusal names.
config::EngineSettings follow_advice(config::EngineSettings settings, const std::string& refusal) {
  std::string advice = refusal.substr(refusal.find("; "));
  advice = advice.substr(0, advice.find(", or "));
  static const std::regex kFlag(R"((-[-a-z]+) (\d+))");
  for (std::sregex_iterator match(advice.begin(), advice.end(), kFlag), end; match != end; ++match) {
    const std::string flag = (*match)[1];
    const int value = std::stoi((*match)[2]);
    if (flag == "-c") settings.context_tokens = value;
    if (flag == "-np") settings.max_sequences = value;
    if (flag == "-ub") settings.micro_batch_tokens = value;
    if (flag == "-ngl") settings.num_gpu_layers = value;
    if (flag == "--n-cpu-moe") settings.num_cpu_expert_layers = value;
  }
  return settings;
}

TEST_CASE("the plan takes its limits from the settings") {
  LargeToy toy("qwen35");
  toy.model.trained_context_tokens = 10000;
  const auto limits = [&](const config::EngineSettings& settings) {
    const Plan plan = toy.fit(settings, {}).plan;
    return std::vector{plan.limits.max_context_tokens, plan.limits.max_runs, plan.limits.max_rows};
  };
  CHECK(limits({}) == std::vector{10000, 4, 4096});
  CHECK(limits({.num_gpu_layers = 1}) == std::vector{10000, 4, 256});
  CHECK(limits({.context_tokens = 20000, .max_sequences = 32, .batch_tokens = 512}) == std::vector{20000, 32, 512});
  CHECK(limits({.batch_tokens = 8192, .micro_batch_tokens = 4096}) == std::vector{10000, 4, 4096});
  CHECK(limits({.max_sequences = 8, .micro_batch_tokens = 2}) == std::vector{10000, 2, 2});
  CHECK(limits({.context_tokens = 100}) == std::vector{100, 2, 128});
  CHECK_THROWS_AS(limits({.context_tokens = 1}), SettingsError);

  const auto num_snapshots = [&](const config::MemorySettings& memory) {
    return toy.fit({.memory = memory}, {}).plan.snapshots.num_items;
  };
  CHECK(num_snapshots({}) == 32);
  CHECK(num_snapshots({.snapshots_per_sequence = 3}) == 12);
  CHECK(num_snapshots({.max_snapshot_bytes = 5 * toy.fit({}, {}).plan.slots.item_bytes()}) == 5);
  CHECK(num_snapshots({.max_snapshot_bytes = 0}) == 0);
}

TEST_CASE("a default context shrinks to the budget, and a chosen one is refused with the shortfall") {
  const LargeToy toy("llama");
  const config::EngineSettings half{
      .num_gpu_layers = 99, .context_tokens = 1 << 19, .max_sequences = 4, .micro_batch_tokens = 8};
  const FakeMachine small{.gpu_bytes = toy.needed_bytes(half)};
  config::EngineSettings settings = half;
  CHECK(toy.fit(settings, small).refusal.empty());
  settings.context_tokens = 0;
  CHECK(toy.fit(settings, small).sacrifice == "-c 524288");
  settings.memory.fit = false;
  CHECK_THAT(
      toy.fit(settings, small).refusal,
      ContainsSubstring("64 MiB more than its budget, set by the GPU's free memory; -c 524288, or -ngl 1 would"));
  CHECK_THAT(toy.fit({}, {.host_bytes = kMiB}).refusal, ContainsSubstring("no settings would fit"));
}

TEST_CASE("a context is not advised if it would lower the sequences that were asked for") {
  const LargeToy toy("qwen35");
  const FakeMachine small{
      .has_gpu = false,
      .host_bytes = toy.needed_bytes({.context_tokens = 192, .max_sequences = 64}, {.has_gpu = false})};
  const std::string refusal = toy.fit({.context_tokens = 1 << 20, .max_sequences = 16384}, small).refusal;
  CHECK_THAT(refusal.substr(refusal.find("; ")), ContainsSubstring("-np") || ContainsSubstring("no settings"));
}

TEST_CASE("as the GPU gets smaller, experts leave it first and then layers") {
  const LargeToy toy("qwen35moe");
  std::vector<std::pair<int, int>> placements;
  for (size_t num_bytes = toy.needed_bytes({}); num_bytes > 0; num_bytes = num_bytes * 9 / 10) {
    const Fit fit = toy.fit({}, {.gpu_bytes = num_bytes});
    REQUIRE(fit.refusal.empty());
    const Placement& placement = fit.plan.placement;
    const std::pair now(fit.plan.uses_gpu ? 2 - placement.num_host_layers : 0, placement.num_host_expert_layers);
    if (placements.empty() || placements.back() != now) placements.push_back(now);
    if (!fit.plan.uses_gpu) break;
  }
  CHECK(placements == std::vector<std::pair<int, int>>{{2, 0}, {2, 1}, {2, 2}, {1, 2}, {0, 0}});
}

TEST_CASE("a windowed layer holds its window whatever the context, and a layer that reads another's holds nothing") {
  const LargeToy toy("gemma4");
  const Plan plan = toy.fit({.context_tokens = 1 << 16, .max_sequences = 3}, {}).plan;
  CHECK(plan.pages.num_bytes() == 1024 * plan.pages.layer_bytes);
  CHECK(plan.slots.num_bytes() == 3 * plan.pages.layer_bytes);  // the heads are alike, and a ring is one page
}

TEST_CASE("attention stays with the cache that it reads") {
  const LargeToy toy("gemma4");
  const Placement placement = toy.fit({.num_gpu_layers = 3}, {}).plan.placement;
  CHECK(placement.site_of(toy.model, mixer_stage(2)) == Site::kHost);
  CHECK(placement.site_of(toy.model, feed_forward_stage(2)) == Site::kMain);
  CHECK(placement.site_of(toy.model, mixer_stage(3)) == Site::kMain);
}

TEST_CASE("on a unified part, layers on the CPU are charged to the same pool") {
  const LargeToy toy("qwen35");
  for (const int num_gpu_layers : {1, 2}) {
    const config::EngineSettings settings{.num_gpu_layers = num_gpu_layers};
    const auto pools = footprint_of(toy.fit(settings, {}).plan, FakeMachine()(settings).machine);
    CHECK(toy.needed_bytes(settings, {.is_unified = true}) == pools.at(0).planned_bytes + pools.at(1).planned_bytes);
  }
}

TEST_CASE("a plan is within its budgets and its settings, or else the refusal's advice is") {
  std::mt19937 random(4);
  const LargeToy toy(GENERATE("llama", "qwen35", "qwen35moe"));
  const auto perhaps = [&](unsigned most) { return random() % 2 == 0 ? 0 : static_cast<int>(1 + random() % most); };
  int num_refusals = 0;
  constexpr int kTurns = 150;
  for (int turn = 0; turn < kTurns; ++turn) {
    CAPTURE(turn);
    config::EngineSettings settings{.context_tokens = 4096 * perhaps(512),
                                    .max_sequences = perhaps(64),
                                    .micro_batch_tokens = perhaps(2) * 128,
                                    .num_cpu_expert_layers = perhaps(2)};
    if (random() % 2 == 0) settings.num_gpu_layers = static_cast<int>(random() % 3);
    const FakeMachine machine{
        .is_unified = random() % 3 == 0, .host_bytes = random() % 1500 * kMiB, .gpu_bytes = random() % 800 * kMiB};
    Fit fit = toy.fit(settings, machine);
    if (!fit.refusal.empty()) {
      ++num_refusals;
      CAPTURE(fit.refusal);
      REQUIRE_FALSE(is_within_budgets(fit.plan, machine(settings).machine));
      if (fit.refusal.find("no settings") != std::string::npos) continue;
      settings = follow_advice(settings, fit.refusal);
      fit = toy.fit(settings, machine);
      REQUIRE(fit.refusal.empty());
    }
    REQUIRE(is_within_budgets(fit.plan, machine(settings).machine));
    if (settings.context_tokens > 0) REQUIRE(fit.plan.limits.max_context_tokens == settings.context_tokens);
    if (settings.num_cpu_expert_layers > 0 && toy.model.experts && fit.plan.uses_gpu) {
      REQUIRE(fit.plan.placement.num_host_expert_layers == settings.num_cpu_expert_layers);
    }
    if (settings.num_gpu_layers > 0) REQUIRE(2 - fit.plan.placement.num_host_layers == settings.num_gpu_layers);
  }
  CHECK(num_refusals > kTurns / 10);
  CHECK(num_refusals < kTurns * 9 / 10);
}

TEST_CASE("with its pools full, a model is charged what was planned, by pool and purpose") {
  const config::EngineSettings settings{.num_gpu_layers = GENERATE(0, 1, 2), .num_cpu_expert_layers = GENERATE(0, 2)};
  const FakeMachine machine{.is_unified = GENERATE(false, true)};
  std::vector<double> shares;
  LoadedModel model(ToyModel(GENERATE("qwen35moe", "gemma4")), settings,
                    {.on_progress = [&](double share) { shares.push_back(share); }, .find_hardware = machine});
  CHECK(std::ranges::is_sorted(shares));
  CHECK(shares.back() == 1);
  fill_and_step(model);
  std::map<std::string, size_t> planned;
  for (const PoolForecast& pool : forecast_of(model).pools) {
    for (const MemoryUse& use : pool.uses) planned[use.pool + " " + use.purpose] = use.num_bytes;
  }
  std::erase_if(planned,
                [](const auto& use) { return use.first.ends_with("program") || use.first.ends_with("requests"); });
  std::map<std::string, size_t> charged;
  for (const MemoryUse& use : model.ledger.entries()) charged[use.pool + " " + use.purpose] = use.num_bytes;
  CHECK(charged == planned);
}

TEST_CASE("settings that do not fit are refused before the GPU is opened") {
  const FakeMachine machine{.gpu_bytes = kMiB, .open_gpu = []() -> std::unique_ptr<kernels::Backend> {
                              throw std::logic_error("the GPU was opened");
                            }};
  CHECK_THROWS_WITH(LoadedModel(ToyModel("llama"), {.num_gpu_layers = 2}, {.find_hardware = machine}),
                    ContainsSubstring("-ngl 0 would fit"));
  CHECK_THAT(LoadedModel(ToyModel("llama"), {}, {.find_hardware = machine}).info.cpu_fallback_cause,
             ContainsSubstring("not even one layer fits"));
}

TEST_CASE("a driver that takes more than was foreseen makes the plan smaller") {
  ToyModel file("llama");
  file.set(".context_length", int64_t{1} << 20U);
  const auto context_tokens = [&](size_t driver_bytes) {
    const FakeMachine machine{.gpu_bytes = 200 * kMiB, .open_gpu = [&] {
                                auto gpu = std::make_unique<FakeGpu>();
                                gpu->free_bytes = 200 * kMiB - driver_bytes;
                                return gpu;
                              }};
    return LoadedModel(file, {}, {.find_hardware = machine}).info.context_tokens;
  };
  CHECK(context_tokens(0) == 1 << 20);
  CHECK(context_tokens(100 * kMiB) < 1 << 19);
}

// Counts its regions, and refuses to make the one with a given number.
class StingyGpu : public FakeGpu {
 public:
  explicit StingyGpu(int num_regions) : num_regions_(num_regions) {}

  std::unique_ptr<kernels::Region> reserve(size_t max_bytes) override {
    if (num_regions_-- == 0) throw kernels::OutOfMemory("no more");
    return FakeGpu::reserve(max_bytes);
  }

 private:
  int num_regions_;
};

TEST_CASE("loading unwinds from whichever allocation fails") {
  int num_failures = 0;
  for (bool is_loaded = false; !is_loaded;) {
    const FakeMachine machine{.open_gpu = [&] { return std::make_unique<StingyGpu>(num_failures); }};
    try {
      const LoadedModel model(ToyModel("qwen35moe"), {.num_cpu_expert_layers = 1}, {.find_hardware = machine});
      is_loaded = true;
    } catch (const kernels::OutOfMemory&) {
      ++num_failures;
    }
  }
  CHECK(num_failures == 6);  // workspace, weights, three pools and activations
}

}  // namespace
}  // namespace outrider::testing
