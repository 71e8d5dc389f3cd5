// The policies against simulated devices, whose costs have the shapes of real ones.
#include "speculative/policy.h"

#include <algorithm>
#include <bit>
#include <cmath>
#include <functional>
#include <random>
#include <set>
#include <tuple>

#include "tests/catch.h"

namespace outrider::speculative {
namespace {

using engine::DraftPolicy;
using engine::Round;
using engine::RoundEntry;

constexpr int kMaxRuns = 32;
constexpr int kMaxRows = 256;
constexpr int kNumTokens = 512;
constexpr int kNumSeeds = 4;

double along(std::initializer_list<std::pair<int, double>> points, int x) {
  const auto* right =
      std::ranges::lower_bound(points.begin() + 1, points.end() - 1, x, {}, &std::pair<int, double>::first);
  const auto* left = right - 1;
  return left->second + (right->second - left->second) * (x - left->first) / (right->first - left->first);
}

int padded(int rows) {
  return rows <= 64    ? static_cast<int>(std::bit_ceil(unsigned(rows)))
         : rows <= 128 ? (rows + 31) / 32 * 32
                       : (rows + 63) / 64 * 64;
}

// Times are in milliseconds.
struct Device {
  const char* name;
  double (*step)(int num_runs, int num_rows);
  double pass;       // of an MTP head
  double block;      // of a DSpark draft
  double gap;        // the host's work, which overlapped steps hide
  double recording;  // of a graph
  double noise;
};

const Device kDense{
    "dense",
    [](int runs, int rows) {
      return 0.08 * runs + 7.4 * along({{1, 1}, {16, 1.04}, {32, 1.25}, {64, 1.5}, {128, 2.4}, {256, 4}}, padded(rows));
    },
    0.45,
    1,
    0.1,
    4,
    0.01};
const Device kExperts{"experts",
                      [](int runs, int rows) {
                        return 0.02 * runs + along({{1, 2.3}, {8, 4}, {32, 10}, {128, 14}, {256, 17}}, rows);
                      },
                      0.25,
                      0.45,
                      0.1,
                      4,
                      0.01};
// One row runs as a chain, so the second costs far more than later ones.
const Device kChained{
    "chained",
    [](int runs, int rows) {
      return 0.01 * runs + along({{1, 1.42}, {2, 2.15}, {4, 2.55}, {8, 3.3}, {32, 8}, {256, 17}}, rows);
    },
    0.21,
    0.55,
    0.1,
    4,
    0.01};
const Device kCpu{"cpu", [](int /*runs*/, int rows) { return 18.0 + 12 * rows; }, 12, 25, 0, 0, 0.08};

struct Scene {
  Device device;
  bool is_block = false;
  int num_clients = 1;
  // A draft's chance, by its number from 0 and its sequence's. The drafter's confidence is this too.
  std::function<double(int position, uint64_t sequence, std::mt19937& random)> chance;
  double context_ms = 0;      // added to every step, unknown to the warm-up
  double draft_surprise = 1;  // real drafting costs this much of the warm-up's
  bool has_random_confidences = false;
  int num_steered_tokens = 0;  // a grammar rejects every draft for so many tokens at the start of a reply

  [[nodiscard]] int max_drafts() const { return is_block ? 7 : kernels::kMaxDrafts; }
  [[nodiscard]] double draft_ms(int runs, int longest) const {
    if (longest == 0) return 0;
    return (is_block ? device.block * (0.93 + 0.01 * longest) : device.pass * longest) * (0.98 + 0.02 * runs);
  }
};

auto constant(double chance) {
  return [chance](int, uint64_t, std::mt19937&) { return chance; };
}

class Simulation {
 public:
  // A depth of -1 is the adaptive policy.
  Simulation(Scene scene, int depth, int seed, int min_length = 0)
      : scene_(std::move(scene)),
        max_drafts_(depth < 0 ? scene_.max_drafts() : depth),
        min_length_(min_length),
        random_(seed),
        policy_(depth < 0 ? make_adaptive_policy(warm_up(), {kMaxRuns, kMaxRows, min_length})
                          : make_fixed_policy(min_length)) {}

  // Tokens a millisecond, over one request from each client.
  double run(int num_tokens = kNumTokens) {
    std::vector<int> num_left(scene_.num_clients, num_tokens);
    double total_ms = 0;
    for (Round round = describe(num_left, num_tokens); !round.entries.empty(); round = describe(num_left, num_tokens)) {
      policy_->choose(round);
      const double ms = play(round);
      for (const RoundEntry& entry : round.entries) num_left[entry.slot] -= 1 + entry.num_accepted;
      policy_->observe(round, ms / 1000);
      total_ms += ms;
    }
    first_id_ += scene_.num_clients;
    return scene_.num_clients * num_tokens / total_ms;
  }

  Scene& scene() { return scene_; }

  std::vector<int> num_verified = std::vector<int>(kMaxRuns);  // by slot
  int num_rounds = 0;
  int num_reads = 0;
  bool broke_a_limit = false;

 private:
  double noisy(double ms) { return ms * std::exp(std::normal_distribution(0.0, scene_.device.noise)(random_)); }

  engine::MeasuredCosts warm_up() {
    const auto step = [&](int runs, int rows) {
      return engine::MeasuredCosts::Sample{runs, rows,
                                           noisy(scene_.device.step(runs, rows) + scene_.device.gap / 3) / 1000};
    };
    const auto draft = [&](int runs, int length) {
      return engine::MeasuredCosts::Sample{runs, length, noisy(scene_.draft_ms(runs, length)) / 1000};
    };
    engine::MeasuredCosts costs{.plain_step = step(kMaxRuns, kMaxRuns)};
    for (const int rows : {1, 2, 3, 4, 5, 8, 9, 16, 17, 32, 33, 64, 65, 96, 97, 128, 129, 192, 193, 256}) {
      costs.steps.push_back(step((rows + max_drafts_) / (1 + max_drafts_), rows));
    }
    for (int runs = 1; runs <= kMaxRuns; runs *= 2) costs.drafts.push_back({draft(runs, 1), draft(runs, 7)});
    return costs;
  }

  [[nodiscard]] Round describe(const std::vector<int>& num_left, int num_tokens) const {
    Round round;
    for (int slot = 0; slot < scene_.num_clients; ++slot) {
      if (num_left[slot] == 0) continue;
      round.entries.push_back({first_id_ + slot, slot, std::min(max_drafts_, num_left[slot] - 1)});
      round.entries.back().is_steered = num_tokens - num_left[slot] < scene_.num_steered_tokens;
    }
    round.num_spare_rows = kMaxRows - static_cast<int>(round.entries.size());
    return round;
  }

  double play(Round& round) {
    int longest = 0;
    int num_drafting = 0;
    for (RoundEntry& entry : round.entries) {
      entry.num_proposed = entry.length;
      longest = std::max(longest, entry.length);
      num_drafting += entry.length > 0 ? 1 : 0;
      for (int i = 0; i < entry.length; ++i)
        entry.confidences[i] = static_cast<float>(scene_.chance(i, entry.sequence_id, random_));
    }
    const std::vector<RoundEntry> truths = round.entries;
    for (RoundEntry& entry : round.entries) {
      if (scene_.has_random_confidences)
        std::ranges::generate(entry.confidences, [&] { return std::uniform_real_distribution<float>()(random_); });
    }
    round.has_confidences = longest > 0 && policy_->wants_confidences(round);
    if (round.has_confidences) policy_->trim(round);
    num_reads += round.has_confidences ? 1 : 0;
    num_rounds += longest > 0 ? 1 : 0;

    const int num_runs = static_cast<int>(round.entries.size());
    int num_rows = num_runs;
    for (int run = 0; run < num_runs; ++run) {
      RoundEntry& entry = round.entries[run];
      while (!entry.is_steered && entry.num_accepted < entry.length &&
             std::bernoulli_distribution(truths[run].confidences[entry.num_accepted])(random_))
        ++entry.num_accepted;
      num_rows += entry.length;
      num_verified[entry.slot] += entry.length;
      broke_a_limit |= entry.length > std::min(entry.max_length, entry.num_proposed) ||
                       (entry.length > 0 && entry.length < min_length_);
    }
    broke_a_limit |= num_rows > kMaxRows;

    const Device& device = scene_.device;
    double ms = device.step(num_runs, num_rows) + scene_.context_ms +
                scene_.draft_ms(num_drafting, longest) * scene_.draft_surprise;
    if (longest > 0) ms += device.gap * (round.has_confidences ? 1.6 : 1);
    // The warm-up covers nearly all shapes; here the first of each size still records.
    if (longest > 0 && recorded_.insert(padded(num_rows)).second && recorded_.size() == 2) ms += device.recording;
    return noisy(ms);
  }

  Scene scene_;
  int max_drafts_;
  int min_length_;
  std::mt19937 random_;
  std::unique_ptr<DraftPolicy> policy_;
  uint64_t first_id_ = 0;
  std::set<int> recorded_;
};

double mean_rate(const Scene& scene, int depth, int num_tokens = kNumTokens) {
  double sum = 0;
  for (int seed = 0; seed < kNumSeeds; ++seed) {
    Simulation simulation(scene, depth, seed);
    sum += simulation.run(num_tokens);
    CHECK_FALSE(simulation.broke_a_limit);
  }
  return sum / kNumSeeds;
}

double best_fixed_rate(const Scene& scene, int num_tokens) {
  double best = 0;
  for (const int depth : {0, 1, 2, 3, 5, 7, 11, 15}) {
    if (depth <= scene.max_drafts()) best = std::max(best, mean_rate(scene, depth, num_tokens));
  }
  return best;
}

TEST_CASE("with poor drafts, even a server's first requests keep nearly all of their plain speed") {
  const Device device = GENERATE(kDense, kExperts, kCpu);
  const double chance = GENERATE(0.0, 0.3);
  const Scene scene{device, GENERATE(false, true), GENERATE(1, 32), constant(chance), GENERATE(0.0, 0.4)};
  CAPTURE(device.name, chance, scene.is_block, scene.num_clients, scene.context_ms);
  CHECK(mean_rate(scene, -1) / mean_rate(scene, 0) > 0.98);
}

TEST_CASE("with good drafts, the adaptive policy is about as fast as the best fixed depth") {
  const Device device = GENERATE(kDense, kExperts, kCpu);
  const auto [is_block, chance] = GENERATE(table<bool, double>({{false, 0.94}, {false, 0.6}, {true, 0.69}}));
  const Scene scene{device, is_block, GENERATE(1, 8, 32), constant(chance)};
  CAPTURE(device.name, chance, scene.is_block, scene.num_clients);
  const int num_tokens = scene.num_clients == 1 ? 8 * kNumTokens : kNumTokens;  // luck evens out
  CHECK(mean_rate(scene, -1, num_tokens) / best_fixed_rate(scene, num_tokens) > 0.95);
}

TEST_CASE("a run of bad luck does not end drafts that gain a little") {
  constexpr int kNumRuns = 32;
  const Scene scene{kChained, true, 1, constant(0.69)};
  const auto total_rate = [&](int depth) {
    double sum = 0;
    for (int seed = 0; seed < kNumRuns; ++seed) sum += Simulation(scene, depth, seed).run(2 * kNumTokens);
    return sum;
  };
  CHECK(total_rate(4) / total_rate(0) > 1.08);
  CHECK(total_rate(-1) / total_rate(4) > 0.97);
}

// Probes are rare, so drafts that are given up on a few counts stay off for whole replies.
TEST_CASE("bad luck in a server's first rounds seldom costs a reply its drafts") {
  constexpr int kNumRuns = 200;
  const Scene scene{kChained, true, 1, constant(0.69)};
  int num_given_up = 0;
  for (int seed = 0; seed < kNumRuns; ++seed) {
    Simulation simulation(scene, -1, seed);
    simulation.run();
    num_given_up += simulation.num_rounds < kNumTokens / 10 ? 1 : 0;
  }
  CHECK(num_given_up < kNumRuns / 20);
}

TEST_CASE("acceptance that falls with depth gives shorter drafts") {
  const Scene scene{kDense, false, 1, [](int position, uint64_t, std::mt19937&) { return position < 3 ? 0.95 : 0.1; }};
  CHECK(mean_rate(scene, -1, 4096) / mean_rate(scene, 3, 4096) > 0.95);
}

TEST_CASE("probes lose under 0.7% of the time, and never stop") {
  const Scene scene{GENERATE(kDense, kExperts), GENERATE(false, true), GENERATE(1, 8), constant(0)};
  Simulation simulation(scene, -1, 0);
  simulation.run();
  const int num_earlier_rounds = simulation.num_rounds;
  CHECK(simulation.run(4096) / mean_rate(scene, 0) > 0.993);
  CHECK(simulation.num_rounds - num_earlier_rounds > 10);
}

TEST_CASE("the policy follows the text from useless drafts to good ones, and back") {
  Scene scene{GENERATE(kDense, kExperts), false, 1, constant(0)};
  Simulation simulation(scene, -1, GENERATE(0, 1, 2));
  const double plain_rate = mean_rate(scene, 0);
  simulation.run(4096);
  scene.chance = simulation.scene().chance = constant(0.9);
  CHECK(simulation.run(2048) > 0.8 * mean_rate(scene, 7));
  simulation.scene().chance = constant(0);
  CHECK(simulation.run(1024) > 0.95 * plain_rate);
}

TEST_CASE("rows go to the sequences whose drafts are accepted") {
  Simulation simulation(
      {kExperts, false, 4, [](int, uint64_t sequence, std::mt19937&) { return sequence % 2 == 0 ? 0.9 : 0.05; }}, -1,
      0);
  simulation.run();
  CHECK(simulation.num_verified[0] > 2 * simulation.num_verified[1]);
}

TEST_CASE("drafts that a grammar rejects do not shorten those of the free text after them") {
  Scene scene{GENERATE(kDense, kExperts), false, GENERATE(1, 8), constant(1)};
  CAPTURE(scene.device.name, scene.num_clients);
  constexpr int kSteeredTokens = 24;
  constexpr int kFreeTokens = 128;
  const double best_ms = kSteeredTokens / mean_rate(scene, 0) + kFreeTokens / mean_rate(scene, -1, kFreeTokens);
  scene.num_steered_tokens = kSteeredTokens;
  Simulation simulation(scene, -1, 0);
  simulation.run(kSteeredTokens + kFreeTokens);
  CHECK((kSteeredTokens + kFreeTokens) / simulation.run(kSteeredTokens + kFreeTokens) < 1.05 * best_ms);
}

TEST_CASE("a grammar that rejects every draft stops the drafting") {
  const Scene scene{.device = GENERATE(kDense, kExperts), .chance = constant(1), .num_steered_tokens = kNumTokens};
  CHECK(mean_rate(scene, -1) / mean_rate(scene, 0) > 0.98);
}

TEST_CASE("costs that the warm-up got wrong are learned") {
  const Scene scene{.device = kExperts, .chance = constant(0.5), .draft_surprise = 8};
  CHECK(mean_rate(scene, 1) / mean_rate(scene, 0) < 0.8);
  CHECK(mean_rate(scene, -1, 2048) / mean_rate(scene, 0) > 0.95);
}

TEST_CASE("confidences are used where they tell drafts apart, and seldom read where they do not") {
  const auto telling = [](int, uint64_t, std::mt19937& random) { return random() % 3 == 0 ? 0.1 : 0.98; };
  const Scene scene{kExperts, true, 1, telling};
  CHECK(mean_rate(scene, -1, 4096) > 1.05 * best_fixed_rate(scene, 4096));

  // Confidences that vary but mean nothing must not cost much.
  Scene misleading{kExperts, true, 1, constant(0.69)};
  misleading.has_random_confidences = true;
  CHECK(mean_rate(misleading, -1, 4096) > 0.96 * best_fixed_rate(misleading, 4096));

  Simulation flat({kExperts, true, 1, constant(0.69)}, -1, 0);
  flat.run(4096);
  CHECK(flat.num_reads < flat.num_rounds / 10);
}

TEST_CASE("no draft is shorter than the least length") {
  Simulation simulation({kExperts, false, GENERATE(1, 32), constant(GENERATE(0.0, 0.8))}, GENERATE(-1, 15), 0, 9);
  simulation.run();
  CHECK(simulation.num_rounds > 0);
  CHECK_FALSE(simulation.broke_a_limit);
}

TEST_CASE("the fixed policy shares scarce rows evenly") {
  Round round{.entries = {{0, 0, 7}, {1, 1, 1}, {2, 2, 7}}, .num_spare_rows = 8};
  make_fixed_policy(0)->choose(round);
  CHECK(std::tuple(round.entries[0].length, round.entries[1].length, round.entries[2].length) == std::tuple(4, 1, 3));
}

}  // namespace
}  // namespace outrider::speculative
