// Cases for draft and read_drafts.
#include <algorithm>
#include <cmath>
#include <map>

#include "kernels/reference/math.h"
#include "kernels/selftest/cases.h"
#include "kernels/selftest/oracle.h"
#include "kernels/selftest/row_ops.h"

namespace outrider::kernels::selftest {
namespace {

using enum DType;

constexpr int kNumDraftSlots = 5;
constexpr int kNumHiddenSamples = 9;  // few, since the reference takes long over a real vocabulary
constexpr Tolerance kConfidenceTolerance = Tolerance{.fp32 = 1e-4, .fp16 = 2e-3}.unquantized();  // absolute

enum class Ids : uint8_t { kSame, kAscending, kShuffled };

struct DraftCase {
  DType type = kQ6_K;
  int vocab_size = 1000;
  int num_outputs = vocab_size;
  Ids ids = Ids::kSame;
  int width = 256;
  int rank = 256;  // 0 without a Markov head
  DType markov_type = kQ8_0;
  bool has_confidence_head = true;
  int first_row = 0;
  int first_index = 1;
  int num_drafts = 7;
  // For each pass, its runs and whether it samples. Like sizes follow each other, so that recordings are reused.
  std::vector<std::pair<int, bool>> passes{{1, false}, {5, true}, {1, true}, {5, false},
                                           {3, true},  {4, true}, {2, false}};
  Launch launch = Launch::kReplayed;
};

// No top_p is a whole number of equal shares, since rows of a random matrix repeat.
SampleSettings sampling_for(Random& random, int kind) {
  const std::array<SampleSettings, 6> kinds{
      {{0.8F, 40, 0.9531F, 0.05F}, {1, 0}, {50, 5}, {0.7F, 20, 0.8137F}, {0}, {2, 0, 0.6013F, 0.02F}}};
  SampleSettings settings = kinds.at(kind % kinds.size());
  settings.seed = random.bits();
  settings.draw = random.below(5000);
  return settings;
}

std::vector<TokenId> make_ids(Random& random, const DraftCase& tested) {
  if (tested.ids == Ids::kSame) return counting(0, tested.num_outputs);
  std::vector<TokenId> ids = random.permutation(tested.vocab_size);
  ids.resize(tested.num_outputs);
  if (tested.ids == Ids::kAscending) std::ranges::sort(ids);
  return ids;
}

struct DraftData {
  DraftData(Trial& trial, const DraftCase& tested)
      : head(trial.matrix({{{tested.type, tested.num_outputs}}, tested.width}, 3)),
        ids(make_ids(trial.random(), tested)),
        hidden(trial.random().activations(kNumHiddenSamples, tested.width)),
        confidence_weight(trial.random().normals(tested.has_confidence_head ? tested.width + tested.rank : 0, 0,
                                                 1 / std::sqrt(static_cast<float>(tested.width + tested.rank)))),
        confidence_bias(tested.has_confidence_head && tested.first_row == 0 ? 1 : 0, 0.4F),
        oracle(trial.reference(), kNumDraftSlots * kInvariantRows, tested.vocab_size),
        head_logits(oracle.multiply(oracle.load(head), hidden)) {
    if (tested.rank == 0) return;
    markov.push_back(trial.matrix({{{tested.markov_type, tested.vocab_size}}, tested.rank},
                                  std::sqrt(static_cast<float>(tested.rank))));
    markov.push_back(trial.matrix({{{tested.markov_type, tested.num_outputs}}, tested.rank}, 2));
    oracle_markov = {&oracle.load(markov[0]), &oracle.load(markov[1])};
  }

  RandomMatrix head;
  std::vector<TokenId> ids;
  Table hidden;
  std::vector<float> confidence_weight;
  std::vector<float> confidence_bias;
  Oracle oracle;
  Table head_logits;                 // for each row of `hidden`
  std::vector<RandomMatrix> markov;  // in and out, or neither
  std::vector<const Matrix*> oracle_markov;
};

float share_of_best(std::span<const float> logits, float chosen_logit) {
  std::array<float, kConfidenceTokens> best{};
  std::ranges::partial_sort_copy(logits, best, std::greater{});
  float total = 0;
  for (const float logit : best) total += std::exp(logit - best[0]);
  return std::exp(chosen_logit - best[0]) / total;
}

class DraftCheck {
 public:
  DraftCheck(Rig& rig, Verdict& verdict, const DraftCase& tested, DraftData& data)
      : rig_(rig), verdict_(verdict), tested_(tested), data_(data) {
    rig.prepare({.max_rows = kNumDraftSlots * kInvariantRows,
                 .max_runs = kNumDraftSlots,
                 .max_outputs = kNumDraftSlots * tested.num_drafts,
                 .max_matrix_inputs = std::max(tested.width, tested.rank),
                 .vocab_size = tested.vocab_size},
                tested.launch);
    hidden_ = rig.activation_buffer(tested.width);
    logits_ = {rig.logits_buffer().data, tested.num_outputs};
    op_ = {.head = &rig.load(data.head),
           .hidden = hidden_.activations(),
           .first_row = tested.first_row,
           .first_index = tested.first_index,
           .num_drafts = tested.num_drafts,
           .markov_in = tested.rank > 0 ? &rig.load(data.markov[0]) : nullptr,
           .markov_out = tested.rank > 0 ? &rig.load(data.markov[1]) : nullptr,
           .confidence_weight = rig.constants(data.confidence_weight),
           .confidence_bias = rig.constants(data.confidence_bias),
           .token_ids = tested.ids == Ids::kSame ? nullptr : rig.token_ids(data.ids),
           .logits = logits_.floats()};
  }

  void check_pass(Random& random, int num_runs, bool is_sampled) {
    std::vector<TokenId> first_tokens;
    const StepLayout layout = make_layout(random, num_runs, is_sampled, first_tokens);
    std::vector<int> picks(layout.num_rows());
    for (int& pick : picks) pick = random.below(kNumHiddenSamples);
    rig_.write(hidden_, data_.hidden.pick(picks));
    rig_.poison(logits_, num_runs * tested_.num_drafts);
    rig_.run_step(layout, [&] { rig_.backend().draft(op_); });

    const std::string label =
        formatted("pass %d (%d %s runs)", num_passes_++, num_runs, is_sampled ? "sampled" : "greedy");
    // Slots that sit a pass out keep their drafts.
    for (const auto& [slot, tokens] : drafted_) {
      if (std::ranges::find(layout.runs, slot, &Run::slot) == layout.runs.end() && tokens_of(read(slot)) != tokens) {
        verdict_.failures.push_back(label + formatted(": changed the drafts of slot %d", slot));
      }
    }
    const Table logits = rig_.read(logits_, num_runs * tested_.num_drafts);
    auto run_picks = picks.begin() + tested_.first_row;
    for (int run = 0; run < num_runs; ++run) {
      if (run > 0) run_picks += layout.runs[run - 1].num_rows;
      check_run(label + formatted(" run %d", run), layout.runs[run].slot, first_tokens[run],
                {run_picks, run_picks + tested_.num_drafts}, logits.slice(run * tested_.num_drafts, tested_.num_drafts),
                is_sampled ? layout.draft_sampling[run] : SampleSettings{});
    }
  }

 private:
  // Some runs start from a draft of an earlier pass, which this pass then replaces.
  StepLayout make_layout(Random& random, int num_runs, bool is_sampled, std::vector<TokenId>& first_tokens) {
    std::vector<int> lengths(num_runs);
    for (int& length : lengths)
      length = std::min(tested_.first_row + tested_.num_drafts + random.below(2), kInvariantRows);
    StepLayout layout = fresh_runs(lengths);
    layout.is_drafting = true;
    for (TokenId& token : layout.tokens) token = random.below(tested_.vocab_size);
    const std::vector<int> slots = random.permutation(kNumDraftSlots);
    int first_row = 0;
    for (int run = 0; run < num_runs; first_row += lengths[run++]) {
      layout.runs[run].slot = slots[run];
      first_tokens.push_back(layout.tokens[first_row]);
      if (run % 2 == 1 && drafted_.contains(slots[run])) {
        layout.tokens[first_row] = draft_token(tested_.first_index + tested_.num_drafts - 1);
        first_tokens.back() = drafted_[slots[run]].back();
      }
      if (is_sampled) layout.draft_sampling.push_back(sampling_for(random, num_sampled_runs_++));
    }
    return layout;
  }

  std::vector<Draft> read(int slot) {
    const std::array<Draft, kMaxDrafts> all = rig_.backend().read_drafts(slot);
    const std::span drafts = std::span(all).subspan(tested_.first_index - 1, tested_.num_drafts);
    for (const Draft& draft : drafts) {
      if (draft.token < 0 || draft.token >= tested_.vocab_size)
        throw BackendError(formatted("a draft is token %d", draft.token));
    }
    return {drafts.begin(), drafts.end()};
  }

  static std::vector<TokenId> tokens_of(const std::vector<Draft>& drafts) {
    std::vector<TokenId> tokens(drafts.size());
    std::ranges::transform(drafts, tokens.begin(), &Draft::token);
    return tokens;
  }

  void check_run(const std::string& label, int slot, TokenId first_token, const std::vector<int>& picks,
                 const Table& logits, SampleSettings settings) {
    const std::vector<Draft> drafts = read(slot);
    std::vector<TokenId> previous = drafted_[slot] = tokens_of(drafts);
    previous.insert(previous.begin(), first_token);
    previous.pop_back();
    Table expected = data_.head_logits.pick(picks);
    Table markov_rows(tested_.num_drafts, 0);
    if (tested_.rank > 0) {
      markov_rows = data_.oracle.embed(*data_.oracle_markov[0], previous);
      const Table biases = data_.oracle.multiply(*data_.oracle_markov[1], markov_rows);
      reference::add_scaled(expected.values.data(), 1, biases.values.data(), static_cast<int>(biases.values.size()));
    }
    verdict_.expect_close(label + " logits", logits, expected,
                          product_tolerance(data_.head.spec()).limit(rig_.backend()));

    settings.draw += tested_.first_index - 1;
    std::vector<float> by_token(tested_.vocab_size, -INFINITY);
    for (int i = 0; i < tested_.num_drafts; ++i, ++settings.draw) {
      for (int output = 0; output < logits.width; ++output) by_token[data_.ids[output]] = logits.row(i)[output];
      const TokenId token = data_.oracle.sample(by_token, {settings}).chosen.token;
      const float confidence = tested_.has_confidence_head
                                   ? predicted_confidence(data_.hidden.row(picks[i]), markov_rows.row(i))
                                   : share_of_best(logits.row(i), by_token[token]);
      if (drafts[i].token == token &&
          std::abs(drafts[i].confidence - confidence) <= kConfidenceTolerance.limit(rig_.backend()))
        continue;
      verdict_.failures.push_back(
          label +
          formatted(" (temperature %g, top-k %d, top-p %g, min-p %g): draft %d is token %d with confidence %.5f, "
                    "but its logits give %d with %.5f",
                    settings.temperature, settings.top_k, settings.top_p, settings.min_p, tested_.first_index + i,
                    drafts[i].token, drafts[i].confidence, token, confidence));
    }
  }

  [[nodiscard]] float predicted_confidence(std::span<const float> hidden, std::span<const float> markov_row) const {
    std::vector<float> joined(hidden.begin(), hidden.end());
    joined.insert(joined.end(), markov_row.begin(), markov_row.end());
    const float bias = data_.confidence_bias.empty() ? 0 : data_.confidence_bias[0];
    return reference::sigmoid(std::inner_product(joined.begin(), joined.end(), data_.confidence_weight.begin(), bias));
  }

  Rig& rig_;
  Verdict& verdict_;
  const DraftCase& tested_;
  DraftData& data_;
  Buffer hidden_;
  Buffer logits_;
  DraftOp op_;
  std::map<int, std::vector<TokenId>> drafted_;  // by slot
  int num_passes_ = 0;
  int num_sampled_runs_ = 0;
};

void check_draft(Trial& trial, const DraftCase& tested) {
  DraftData data(trial, tested);
  trial.for_each_subject([&](Rig& rig, Verdict& verdict) {
    DraftCheck check(rig, verdict, tested, data);
    for (const auto& [num_runs, is_sampled] : tested.passes) check.check_pass(trial.random(), num_runs, is_sampled);
  });
}

}  // namespace

void add_draft_cases(std::vector<Case>& cases) {
  const auto add = [&](const std::string& name, Size size, const DraftCase& tested) {
    add_case(cases, "draft/" + name, size, check_draft, tested);
  };
  add("markov", Size::kSmall, {.launch = Launch::kDirect});
  add("markov-replayed", Size::kSmall, {});
  add("reduced-from-row-1", Size::kSmall,
      {.type = kF16,
       .num_outputs = 333,
       .ids = Ids::kShuffled,
       .width = 96,
       .rank = 16,
       .markov_type = kF32,
       .first_row = 1});
  add("15-drafts", Size::kSmall,
      {.type = kQ4_K,
       .vocab_size = 403,
       .rank = 32,
       .markov_type = kBF16,
       .has_confidence_head = false,
       .num_drafts = kMaxDrafts});
  add("no-markov", Size::kSmall, {.num_outputs = 500, .ids = Ids::kAscending, .rank = 0, .num_drafts = 4});
  add("third-alone", Size::kSmall, {.rank = 0, .has_confidence_head = false, .first_index = 3, .num_drafts = 1});

  const std::vector<std::pair<int, bool>> few_passes{{1, false}, {5, true}, {1, true}};
  add("dspark-248320", Size::kLarge, {.vocab_size = kModelVocabSize, .passes = few_passes});
  add("dspark-27b-32000-of-248320", Size::kLarge,
      {.vocab_size = kModelVocabSize,
       .num_outputs = 32'000,
       .ids = Ids::kAscending,
       .width = kDenseModel.width,
       .markov_type = kBF16});
  add("mtp-248320", Size::kLarge,
      {.vocab_size = kModelVocabSize,
       .width = 512,
       .rank = 0,
       .has_confidence_head = false,
       .first_index = 2,
       .num_drafts = 1});
}

}  // namespace outrider::kernels::selftest
