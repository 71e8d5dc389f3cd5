#include <algorithm>
#include <cmath>

#include "kernels/selftest/cases.h"

namespace outrider::kernels::selftest {
namespace {

constexpr int kNumSteps = 4;

enum class Logits : uint8_t {
  kSpread,
  kTied,    // in steps of a half, with several at the top
  kFlat,    // all equal
  kBroken,  // with NaNs and minus infinities
};

enum class Adjustments : uint8_t {
  kNone,
  kLeaders,  // bans, biases and counts among the best tokens
  kBanMost,  // all but five tokens
};

enum class Masks : uint8_t { kNone, kMixed };  // mixed: rows allow all, half, one token in 64, or a single one

struct SamplingCase {
  std::vector<SampleSettings> settings;  // rows take them in turn
  Logits logits = Logits::kSpread;
  Adjustments adjustments = Adjustments::kNone;
  int vocab_size = 0;
  Masks masks = Masks::kNone;
};

Table make_logits(Random& random, Logits kind, int num_rows, int vocab_size) {
  Table table(num_rows, vocab_size);
  for (float& logit : table.values) {
    logit = 3 * random.normal();
    if (kind == Logits::kTied) logit = std::min(std::round(2 * logit) / 2, 7.0F);
    if (kind == Logits::kFlat) logit = -3;
    if (kind == Logits::kBroken && random.below(4) == 0) logit = random.below(2) == 0 ? NAN : -INFINITY;
  }
  return table;
}

std::vector<TokenAdjustment> make_adjustments(Random& random, Adjustments kind, std::span<const float> logits) {
  std::vector<TokenAdjustment> adjustments;
  if (kind == Adjustments::kNone) return adjustments;
  std::vector<int> tokens = random.permutation(static_cast<int>(logits.size()));
  if (kind == Adjustments::kBanMost) {
    for (size_t i = 5; i < tokens.size(); ++i) adjustments.push_back({.token = tokens[i], .bias = -INFINITY});
    return adjustments;
  }
  constexpr int kLeaders = 12;
  std::ranges::partial_sort(tokens, tokens.begin() + kLeaders, std::greater{},
                            [&](int token) { return logits[token]; });
  for (int i = 0; i < kLeaders; ++i) {
    if (random.below(4) == 0) continue;
    const float bias = random.below(4) == 0 ? -INFINITY : random.between(-1, 1);
    adjustments.push_back({.token = tokens[i], .bias = bias, .count = random.below(3)});
  }
  adjustments.push_back({.token = tokens.back(), .bias = 9, .count = 1});
  return adjustments;
}

std::vector<uint32_t> make_mask(Random& random, int slot, int vocab_size) {
  if (slot % 5 == 0) return {};
  std::vector<uint32_t> mask(mask_words(vocab_size));
  const auto allow = [&](int token) { mask[token / 32] |= 1U << (static_cast<uint32_t>(token) % 32); };
  allow(slot % 2 == 0 ? vocab_size - 1 : random.below(vocab_size));
  for (int token = 0; slot % 5 < 4 && token < vocab_size; ++token) {
    if (random.below(slot % 5 == 1 ? 2 : 64) == 0) allow(token);
  }
  return mask;
}

struct SamplingStep {
  Table logits;
  std::vector<SampleRequest> requests;
};

// A slot has the same logits in every step, so that counting its last token changes its choice. Its row moves, and the
// last step has one row alone.
std::vector<SamplingStep> make_steps(Random& random, const SamplingCase& tested, int num_slots) {
  const Table logits = make_logits(random, tested.logits, num_slots, tested.vocab_size);
  std::vector<SampleRequest> by_slot(num_slots);
  for (int slot = 0; slot < num_slots; ++slot) {
    by_slot[slot] = {tested.settings[slot % tested.settings.size()],
                     make_adjustments(random, tested.adjustments, logits.row(slot))};
    if (tested.masks == Masks::kMixed) by_slot[slot].allowed = make_mask(random, slot, tested.vocab_size);
    by_slot[slot].settings.seed = random.bits();
    by_slot[slot].settings.slot = slot;
  }
  std::vector<SamplingStep> steps(kNumSteps);
  for (int i = 0; i < kNumSteps; ++i) {
    std::vector<int> slots = random.permutation(num_slots);
    if (i == kNumSteps - 1) slots.resize(1);
    steps[i].logits = logits.pick(slots);
    for (const int slot : slots) {
      SampleSettings& settings = steps[i].requests.emplace_back(by_slot[slot]).settings;
      settings.draw = i;
      settings.count_last_sampled = settings.count_last_sampled && i > 0;
    }
  }
  return steps;
}

// Keeps two steps queued, and returns each one's results.
std::vector<std::vector<SampleResult>> play(Rig& rig, const std::vector<SamplingStep>& steps) {
  const int num_slots = steps[0].logits.num_rows;
  rig.prepare(
      {.max_rows = num_slots, .max_runs = num_slots, .max_outputs = num_slots, .vocab_size = steps[0].logits.width});
  std::vector<Buffer> buffers;
  for (const SamplingStep& step : steps) rig.write(buffers.emplace_back(rig.logits_buffer()), step.logits);
  std::vector<std::vector<SampleResult>> results;
  for (size_t i = 0; i < steps.size(); ++i) {
    StepLayout layout = fresh_runs(std::vector(steps[i].requests.size(), 1));
    layout.output_rows = counting(0, layout.num_rows());
    for (int row = 0; row < layout.num_rows(); ++row) layout.runs[row].slot = steps[i].requests[row].settings.slot;
    rig.backend().set_step(layout);
    rig.backend().sample(buffers[i].floats(), steps[i].requests);
    if (i > 0) results.push_back(rig.backend().collect());
  }
  results.push_back(rig.backend().collect());
  return results;
}

// The last step's lone row was among the first step's rows, with the same logits.
void check_invariance(const std::vector<SamplingStep>& steps, const std::vector<std::vector<SampleResult>>& results,
                      Verdict& verdict) {
  const auto top_logprobs = [](const SampleResult& result) {
    Table table(1, static_cast<int>(result.top.size()));
    std::ranges::transform(result.top, table.values.begin(), &TokenLogprob::logprob);
    return table;
  };
  for (size_t row = 0; row < steps[0].requests.size(); ++row) {
    if (steps[0].requests[row].settings.slot != steps.back().requests[0].settings.slot) continue;
    verdict.expect_same_bits("logprobs alone and among others", top_logprobs(results.back()[0]),
                             top_logprobs(results[0][row]));
  }
}

void check_sampling(Trial& trial, const SamplingCase& tested) {
  const std::vector<SamplingStep> steps = make_steps(trial.random(), tested, kInvariantRows);
  Rig reference(trial.reference());
  const auto expected = play(reference, steps);
  trial.for_each_subject([&](Rig& rig, Verdict& verdict) {
    const auto got = play(rig, steps);
    for (size_t i = 0; i < steps.size(); ++i) {
      for (size_t row = 0; row < expected[i].size(); ++row) {
        const SampleSettings& settings = steps[i].requests[row].settings;
        const std::string label = formatted("step %zu row %zu (temperature %g, top-k %d, top-p %g, min-p %g)", i, row,
                                            settings.temperature, settings.top_k, settings.top_p, settings.min_p);
        verdict.expect_same_sample(label, got[i].at(row), expected[i][row], settings.num_top_logprobs >= 0);
      }
    }
    check_invariance(steps, got, verdict);
  });
}

std::vector<std::pair<std::string, SamplingCase>> variants() {
  // A high temperature makes the last token kept as likely as the first, so a cut in the wrong place shows.
  constexpr float kHot = 50;
  const SampleSettings usual{.temperature = 0.8F, .top_k = 40, .top_p = 0.95F, .min_p = 0.05F};
  const std::vector<SampleSettings> top_k{{kHot, 1},    {kHot, 2}, {kHot, 20},  {kHot, 40},
                                          {kHot, 1000}, {kHot, 0}, {1, 300'000}};
  const std::vector<SampleSettings> top_p{{1, 0, 0.9F},      {1, 0, 0.3001F}, {kHot, 20, 0.52F},
                                          {kHot, 40, 0.81F}, {kHot, 0, 0},    {1, 1000, 0.9505F}};
  const std::vector<SampleSettings> min_p{
      {kHot, 0, 1, 0.3F}, {kHot, 40, 1, 0.8F}, {1, 0, 1, 0.001F}, {kHot, 0, 1, 1}, usual};
  const std::vector<SampleSettings> penalties{
      {.repeat_penalty = 1.3F, .count_last_sampled = true},
      {.frequency_penalty = 0.7F, .count_last_sampled = true},
      {.presence_penalty = 1.5F, .count_last_sampled = true, .num_top_logprobs = 0},
      {.temperature = 0.7F, .top_k = 20, .repeat_penalty = 1.1F, .frequency_penalty = 0.2F, .presence_penalty = -0.4F}};
  const std::vector<SampleSettings> logprobs{{.num_top_logprobs = 1},
                                             {.temperature = 1, .num_top_logprobs = 40},
                                             {.temperature = 1, .top_k = 5, .num_top_logprobs = kMaxTopLogprobs}};
  const std::vector<SampleSettings> mixed{{},     {kHot, 3}, {kHot, 20, 0.52F}, {kHot, 40}, {1, 0, 0.70001F},
                                          {1, 0}, usual,     logprobs[1]};
  return {
      {"greedy", {{SampleSettings{}}}},
      {"top-k", {top_k}},
      {"top-p", {top_p}},
      {"min-p", {min_p}},
      {"ties", {mixed, Logits::kTied}},
      {"all-equal", {mixed, Logits::kFlat}},
      {"nan", {mixed, Logits::kBroken}},
      {"bias", {mixed, Logits::kSpread, Adjustments::kLeaders}},
      {"most-banned", {mixed, Logits::kSpread, Adjustments::kBanMost}},
      {"penalties", {penalties, Logits::kSpread, Adjustments::kLeaders}},
      {"last-sampled-penalty", {penalties}},
      {"masks", {mixed, Logits::kSpread, Adjustments::kNone, 0, Masks::kMixed}},
      {"masks-and-penalties", {penalties, Logits::kSpread, Adjustments::kLeaders, 0, Masks::kMixed}},
      {"scoring", {{{.num_top_logprobs = 0, .scored_token = 7}, usual, {.num_top_logprobs = 3, .scored_token = 999}}}},
      {"logprobs", {logprobs, Logits::kSpread, Adjustments::kLeaders}}};
}

}  // namespace

void add_sampling_cases(std::vector<Case>& cases) {
  for (auto [name, tested] : variants()) {
    for (const auto& [vocab_size, size] : {std::pair{1000, Size::kSmall}, {kModelVocabSize, Size::kLarge}}) {
      tested.vocab_size = vocab_size;
      add_case(cases, "sample/" + name + "-" + std::to_string(vocab_size), size, check_sampling, tested);
    }
  }
  add_case(
      cases, "sample/odd-vocabulary", Size::kSmall, check_sampling,
      {{{1, 0}, {1, 40, 0.9F}, {.num_top_logprobs = kMaxTopLogprobs}}, Logits::kSpread, Adjustments::kLeaders, 77});
}

}  // namespace outrider::kernels::selftest
