// Cases for sample's verification of drafts, and for the tokens that stand for drafts and for its choice.
#include <algorithm>
#include <map>

#include "kernels/selftest/cases.h"
#include "kernels/selftest/oracle.h"

namespace outrider::kernels::selftest {
namespace {

constexpr int kNumSlots = 5;
constexpr int kWidth = 256;
constexpr int kHeadOutputs = 64;
constexpr int kPrefillRows = 19;

struct VerificationCase {
  bool has_device_drafts = false;
  std::vector<SampleSettings> settings;  // slots take them in turn
  int vocab_size = 1000;
  int num_rounds = kMaxDrafts + 2;
};

struct VerificationData {
  VerificationData(Trial& trial, int vocab_size)
      : table(trial.matrix({{{DType::kQ4_K, vocab_size}}, kWidth})),
        head(trial.matrix({{{DType::kF16, kHeadOutputs}}, kWidth})),
        ids(trial.random().permutation(vocab_size)),
        hidden(trial.random().activations(4, kWidth)),
        background(trial.random().activations(3, vocab_size, {3})),
        oracle(trial.reference(), kNumSlots * kInvariantRows + kPrefillRows, vocab_size),
        oracle_table(oracle.load(table)) {
    ids.resize(kHeadOutputs);
  }

  RandomMatrix table;
  RandomMatrix head;
  std::vector<TokenId> ids;
  Table hidden;      // so few that drafts repeat
  Table background;  // logits
  Oracle oracle;
  const Matrix& oracle_table;
};

// A round's step, and the same with every token and count spelled out.
struct Round {
  StepLayout layout;
  Table logits;
  std::vector<SampleRequest> requests;
  std::vector<TokenId> plain_tokens;
  std::vector<SampleRequest> plain_requests;
};

using Counts = std::map<TokenId, int>;

std::vector<TokenAdjustment> as_adjustments(const Counts& counts) {
  std::vector<TokenAdjustment> adjustments;
  for (const auto& [token, count] : counts) adjustments.push_back({.token = token, .count = count});
  return adjustments;
}

// After the penalties, `winner` leads the rivals by less than any one count is worth, so a wrong count changes a greedy
// choice. A sampled one gets a lead that no noise undoes.
void rig_logits(std::span<float> logits, TokenId winner, const std::vector<TokenId>& rivals, const Counts& counts,
                const SampleSettings& settings) {
  const auto set = [&](TokenId token, float logit) {
    if (const auto found = counts.find(token); found != counts.end()) {
      logit += static_cast<float>(found->second) * settings.frequency_penalty + settings.presence_penalty;
      logit *= settings.repeat_penalty;
    }
    logits[token] = logit;
  };
  for (const TokenId rival : rivals) set(rival, 14);
  set(winner, 14.25F + 25 * settings.temperature);
}

class VerificationCheck {
 public:
  VerificationCheck(Rig& rig, Random& random, const VerificationCase& tested, VerificationData& data)
      : rig_(rig), random_(random), tested_(tested), data_(data) {
    rig.prepare({.max_rows = kNumSlots * kInvariantRows + kPrefillRows,
                 .max_runs = kNumSlots,
                 .max_outputs = kNumSlots * kInvariantRows,
                 .vocab_size = tested.vocab_size},
                Launch::kReplayed);
    table_ = &rig.load(data.table);
    stream_ = rig.stream_buffers(std::vector(kWidth, 1.0F));
    hidden_ = rig.activation_buffer(kWidth);
    logits_ = rig.logits_buffer();
    draft_ = {.head = &rig.load(data.head),
              .hidden = hidden_.activations(),
              .token_ids = rig.token_ids(data.ids),
              .logits = logits_.floats()};
  }

  void check_round(int index, Verdict& verdict) {
    std::vector<int> slots = random_.permutation(kNumSlots);
    if (index % 4 == 3) slots.resize(1);
    choose_drafts(slots);
    Round round;
    for (const int slot : slots) add_run(round, slot, index);
    rig_.write(logits_, round.logits);
    rig_.start_step(round.layout, [&] { rig_.backend().embed(*table_, stream_.stream); });
    rig_.backend().sample(logits_.floats(), round.requests);
    const std::vector<SampleResult> results = rig_.backend().collect();
    verdict.expect_close(formatted("round %d's embedded tokens", index),
                         rig_.read(stream_.residual, round.layout.num_rows()),
                         data_.oracle.embed(data_.oracle_table, round.plain_tokens),
                         kProductTolerance.unquantized().limit(rig_.backend()));

    bool stands = true;
    for (size_t i = 0; i < round.requests.size(); ++i) {
      const SampleSettings& settings = round.requests[i].settings;
      const TokenId input = round.plain_tokens[round.layout.output_rows[i]];
      stands = settings.draft_index == 0 || (stands && last_sampled_[settings.slot] == input);
      const std::string label = formatted("round %d request %zu (draft %d, temperature %g)", index, i,
                                          settings.draft_index, settings.temperature);
      if (results.at(i).stands != stands)
        verdict.failures.push_back(label + (stands ? " should stand" : " should not stand"));
      if (!stands) continue;
      const SampleResult expected = data_.oracle.sample(round.logits.row(static_cast<int>(i)), round.plain_requests[i]);
      verdict.expect_same_sample(label, results[i], expected, settings.num_top_logprobs >= 0);
      last_sampled_[settings.slot] = expected.chosen.token;
    }
  }

 private:
  // On the device they come from two ops, of which the second must leave the first's alone.
  void choose_drafts(const std::vector<int>& slots) {
    if (!tested_.has_device_drafts) {
      for (const int slot : slots) {
        drafts_[slot].resize(kMaxDrafts);
        for (TokenId& token : drafts_[slot]) token = data_.ids[random_.below(5)];
      }
      return;
    }
    StepLayout layout = fresh_runs(std::vector(slots.size(), kMaxDrafts));
    layout.is_drafting = true;
    for (size_t i = 0; i < slots.size(); ++i) layout.runs[i].slot = slots[i];
    std::vector<int> picks(layout.num_rows());
    for (int& pick : picks) pick = random_.below(data_.hidden.num_rows);
    rig_.write(hidden_, data_.hidden.pick(picks));
    const auto queue = [&] {
      for (const auto& [first_row, count] : {std::pair{0, 7}, {7, kMaxDrafts - 7}}) {
        draft_.first_row = first_row;
        draft_.first_index = first_row + 1;
        draft_.num_drafts = count;
        rig_.backend().draft(draft_);
      }
    };
    rig_.run_step(layout, queue, 1);
    for (const int slot : slots) {
      drafts_[slot].clear();
      for (const Draft& draft : rig_.backend().read_drafts(slot)) {
        if (std::ranges::count(data_.ids, draft.token) == 0)
          throw BackendError(formatted("a draft is token %d", draft.token));
        drafts_[slot].push_back(draft.token);
      }
    }
  }

  // The last slot never drafts, and sometimes has a prefill run, which sets output rows apart from the step's rows.
  void add_run(Round& round, int slot, int index) {
    const int num_accepted = slot == kNumSlots - 1 ? 0 : (7 * index + 5 * slot) % (kMaxDrafts + 1);
    const int num_drafts = slot == kNumSlots - 1 ? 0 : std::min(num_accepted + (index + slot) % 3 * 4, kMaxDrafts);
    const int num_silent = slot == kNumSlots - 1 && index % 2 == 0 ? kPrefillRows : 0;
    StepLayout& layout = round.layout;
    layout.runs.push_back({.num_rows = num_silent + 1 + num_drafts, .slot = slot, .first_page = slot});
    layout.pages = counting(0, kNumSlots);
    const auto add_token = [&](TokenId given, TokenId plain) {
      layout.tokens.push_back(given);
      round.plain_tokens.push_back(plain);
    };
    for (int i = 0; i < num_silent; ++i) add_token(i, i);

    const std::vector<TokenId>& drafts = drafts_[slot];
    const bool has_anchor = num_silent == 0 && last_sampled_.contains(slot);
    const TokenId anchor = has_anchor ? last_sampled_[slot] : data_.ids[0];
    std::vector<TokenId> rivals = drafts;
    rivals.insert(rivals.end(), {anchor, random_.below(tested_.vocab_size)});
    SampleSettings plain = tested_.settings[(slot + index) % tested_.settings.size()];
    plain.seed = random_.bits();
    plain.slot = slot;
    // The host counts an earlier token, and a penalty window may be too short for all the drafts.
    const Counts earlier{{drafts[2], 2}};
    const int window = slot == 1 ? 3 : kMaxDrafts;
    for (int row = 0; row <= num_drafts; ++row, ++plain.draw) {
      layout.output_rows.push_back(layout.num_rows());
      if (row == 0) {
        add_token(has_anchor ? kLastSampled : anchor, anchor);
      } else {
        add_token(tested_.has_device_drafts ? draft_token(row) : drafts[row - 1], drafts[row - 1]);
      }
      SampleSettings settings = plain;
      settings.draft_index = row;
      settings.num_counted_drafts = tested_.has_device_drafts ? std::min(row, window) : 0;
      settings.count_last_sampled = has_anchor && num_drafts == 0;
      Counts counts = earlier;
      for (int i = row - std::min(row, window); i < row; ++i) ++counts[drafts[i]];
      round.requests.push_back({settings, as_adjustments(tested_.has_device_drafts ? earlier : counts)});
      if (settings.count_last_sampled) ++counts[anchor];
      round.plain_requests.push_back({plain, as_adjustments(counts)});

      // Rows after the rejected one agree with their drafts again, and must not stand for that.
      round.logits.append(data_.background.slice(random_.below(data_.background.num_rows), 1));
      const std::span<float> logits = round.logits.row(round.logits.num_rows - 1);
      if (row < num_drafts && row != num_accepted) {
        rig_logits(logits, drafts[row], rivals, counts, plain);
      } else if (plain.temperature <= 0) {
        const auto other =
            std::ranges::find_if(rivals, [&](TokenId it) { return row == num_drafts || it != drafts[row]; });
        rig_logits(logits, other != rivals.end() ? *other : rivals.back(), rivals, counts, plain);
      }
    }
  }

  Rig& rig_;
  Random& random_;
  const VerificationCase& tested_;
  VerificationData& data_;
  const Matrix* table_ = nullptr;
  StreamBuffers stream_;
  Buffer hidden_;
  Buffer logits_;
  DraftOp draft_;
  std::map<int, std::vector<TokenId>> drafts_;  // by slot
  std::map<int, TokenId> last_sampled_;
};

void check_verification(Trial& trial, const VerificationCase& tested) {
  VerificationData data(trial, tested.vocab_size);
  trial.for_each_subject([&](Rig& rig, Verdict& verdict) {
    VerificationCheck check(rig, trial.random(), tested, data);
    // After a wrong choice the slots' tokens differ, and so would every later round.
    for (int round = 0; round < tested.num_rounds && verdict.failures.empty(); ++round)
      check.check_round(round, verdict);
  });
}

}  // namespace

void add_verification_cases(std::vector<Case>& cases) {
  const SampleSettings usual{.temperature = 0.8F, .top_k = 40, .top_p = 0.9531F, .min_p = 0.05F};
  const SampleSettings penalised{.repeat_penalty = 1.2F, .frequency_penalty = 0.5F, .presence_penalty = 0.75F};
  const SampleSettings with_logprobs{.temperature = 1, .top_k = 20, .frequency_penalty = 0.5F, .num_top_logprobs = 5};
  const std::vector<std::pair<std::string, std::vector<SampleSettings>>> variants{
      {"greedy", {SampleSettings{}}},
      {"sampled", {usual, {.temperature = 1}}},
      {"penalties", {penalised, {.frequency_penalty = 0.5F}, {.presence_penalty = 0.5F}}},
      {"logprobs", {with_logprobs, {.frequency_penalty = 1, .num_top_logprobs = 0}, {.num_top_logprobs = 20}}}};
  for (const bool on_device : {false, true}) {
    const std::string prefix = on_device ? "verify/device-" : "verify/host-";
    for (const auto& [name, settings] : variants) {
      add_case(cases, prefix + name, Size::kSmall, check_verification, {on_device, settings});
    }
    add_case(cases, prefix + "mixed-248320", Size::kLarge, check_verification,
             {on_device, {{}, usual, penalised, with_logprobs}, kModelVocabSize, 4});
  }
}

}  // namespace outrider::kernels::selftest
