#include <algorithm>
#include <cmath>

#include "kernels/backends.h"
#include "kernels/reference/reference_backend.h"
#include "kernels/selftest/rig.h"
#include "tests/catch.h"

namespace outrider::kernels {
namespace {

using selftest::counting;
using selftest::fresh_runs;
using selftest::Random;
using selftest::Rig;
using selftest::Table;

constexpr int kVocabSize = 8;
constexpr int kNumDrafts = 3;
constexpr int kRows = kNumDrafts + 1;

std::unique_ptr<Backend> make_backend(const std::string& name) {
  return name == "cpu" ? make_cpu_backend(1) : std::make_unique<ReferenceBackend>(1);
}

// One draft in every `period` is accepted whatever the target would have chosen.
class LenientBackend : public ReferenceBackend {
 public:
  explicit LenientBackend(int period) : ReferenceBackend(1), period_(period) {}

  void sample(float* logits, std::span<const SampleRequest> requests) override {
    std::vector<SampleRequest> changed(requests.begin(), requests.end());
    for (size_t i = 1; i < changed.size(); ++i) {
      if (random_.below(period_) == 0) changed[i - 1].adjustments = {{.token = step().tokens[i], .bias = 100}};
    }
    ReferenceBackend::sample(logits, changed);
  }

 private:
  int period_;
  Random random_{5};
};

// A target whose logits are a table's row for the token before, and a drafter that knows the table roughly, lacks two
// tokens and numbers the others in its own way.
class ToyPair {
 public:
  explicit ToyPair(Backend& backend) : backend_(backend), rig_(backend) {
    rig_.prepare({.max_rows = kRows, .max_outputs = kRows, .vocab_size = kVocabSize});
    const std::vector<TokenId> ids{6, 0, 3, 7, 2, 5};
    const auto num_outputs = static_cast<int>(ids.size());
    Random random(11);
    target_logits = random.activations(kVocabSize, kVocabSize, {0.7F});
    Table one_hot(kVocabSize, kVocabSize);
    Table guesses = random.activations(num_outputs, kVocabSize, {0.4F});
    for (int token = 0; token < kVocabSize; ++token) {
      one_hot.row(token)[token] = 1;
      for (int i = 0; i < num_outputs; ++i) guesses.row(i)[token] += target_logits.row(token)[ids[i]];
    }
    target_ = load(target_logits);
    stream_ = rig_.stream_buffers(std::vector(kVocabSize, 1.0F)).stream;
    const selftest::Buffer hidden = rig_.activation_buffer(kVocabSize);
    rig_.write(hidden, Table(kRows, kVocabSize));
    draft_ = {.head = load(Table(num_outputs, kVocabSize)),
              .hidden = hidden.activations(),
              .num_drafts = kNumDrafts,
              .markov_in = load(one_hot),
              .markov_out = load(guesses),
              .token_ids = rig_.token_ids(ids),
              .logits = rig_.logits_buffer().floats()};
  }

  // At least `num_tokens` tokens, after a first one of 0. With no `draft_settings` there is no drafting.
  std::vector<TokenId> generate(int num_tokens, SampleSettings settings, std::optional<SampleSettings> draft_settings) {
    std::vector<TokenId> tokens{0};
    while (std::ssize(tokens) <= num_tokens) {
      StepLayout layout = fresh_runs({draft_settings ? kRows : 1});
      layout.tokens[0] = tokens.size() == 1 ? 0 : kLastSampled;
      if (draft_settings) {
        draft_settings->draw = tokens.size();
        StepLayout pass = layout;
        pass.is_drafting = true;
        pass.draft_sampling = {*draft_settings};
        rig_.run_step(pass, [&] { backend_.draft(draft_); });
      }
      layout.output_rows = counting(0, layout.num_rows());
      std::vector<SampleRequest> requests;
      for (int row = 0; row < layout.num_rows(); ++row) {
        if (row > 0) layout.tokens[row] = draft_token(row);
        settings.draw = tokens.size() + row;
        settings.draft_index = row;
        requests.push_back({settings});
      }
      rig_.start_step(layout, [&] { backend_.embed(*target_, stream_); });
      backend_.sample(stream_.residual, requests);
      for (const SampleResult& result : backend_.collect()) {
        if (result.stands) tokens.push_back(result.chosen.token);
      }
      ++num_steps;
    }
    tokens.resize(num_tokens + 1);
    return tokens;
  }

  Table target_logits;
  int num_steps = 0;

 private:
  const Matrix* load(const Table& table) {
    const MatrixSpec spec{{{DType::kF32, table.num_rows}}, table.width};
    const HostRows rows{reinterpret_cast<const std::byte*>(table.values.data())};
    return matrices_
        .emplace_back(backend_.load_matrix(spec, {&rows, 1}, rig_.pool(1, backend_.matrix_bytes(spec)).base))
        .get();
  }

  Backend& backend_;
  Rig rig_;
  std::vector<std::unique_ptr<Matrix>> matrices_;
  const Matrix* target_ = nullptr;
  Stream stream_;
  DraftOp draft_;
};

std::vector<double> exact_chances(std::span<const float> logits, const SampleSettings& settings) {
  std::vector<double> chances;
  double total = 0;
  for (const float logit : logits) {
    const auto rank = std::ranges::count_if(logits, [&](float other) { return other > logit; });
    total +=
        chances.emplace_back(settings.top_k > 0 && rank >= settings.top_k ? 0 : std::exp(logit / settings.temperature));
  }
  for (double& chance : chances) chance /= total;
  return chances;
}

// Pearson's chi-square for which token follows which, as a normal deviate (by Wilson and Hilferty's cube root).
double misfit(Backend& backend, SampleSettings settings, SampleSettings draft_settings) {
  constexpr int kSeeds = 400;
  constexpr int kTokensPerSeed = 100;
  ToyPair pair(backend);
  Table counts(kVocabSize, kVocabSize);
  for (int seed = 0; seed < kSeeds; ++seed) {
    settings.seed = draft_settings.seed = seed;
    const std::vector<TokenId> tokens = pair.generate(kTokensPerSeed, settings, draft_settings);
    for (size_t i = 1; i < tokens.size(); ++i) ++counts.row(tokens[i - 1])[tokens[i]];
  }
  // Drafts were both accepted and rejected.
  CHECK(pair.num_steps < kSeeds * kTokensPerSeed * 3 / 4);
  CHECK(pair.num_steps > kSeeds * kTokensPerSeed / 3);

  double chi_square = 0;
  double freedom = 0;
  for (int previous = 0; previous < kVocabSize; ++previous) {
    const std::vector<double> chances = exact_chances(pair.target_logits.row(previous), settings);
    double total = 0;
    for (const float count : counts.row(previous)) total += count;
    REQUIRE(total > 500);
    for (int token = 0; token < kVocabSize; ++token) {
      const double expected = total * chances[token];
      const double count = counts.row(previous)[token];
      if (expected == 0 && count == 0) continue;
      chi_square += (count - expected) * (count - expected) / expected;
      ++freedom;
    }
    --freedom;
  }
  const double variance = 2 / (9 * freedom);
  return (std::cbrt(chi_square / freedom) - 1 + variance) / std::sqrt(variance);
}

constexpr double kMaxMisfit = 3.72;  // which the right distribution passes 9,999 times in 10,000

TEST_CASE("drafted tokens have the target's distribution") {
  const auto backend = make_backend(GENERATE("reference", "cpu"));
  CHECK(misfit(*backend, {.temperature = 1}, {.temperature = 1}) < kMaxMisfit);
  CHECK(misfit(*backend, {.temperature = 0.7F, .top_k = 6}, {.temperature = 0.7F, .top_k = 6}) < kMaxMisfit);
  CHECK(misfit(*backend, {.temperature = 1.3F}, {.temperature = 0.6F, .top_p = 0.8F}) < kMaxMisfit);
}

TEST_CASE("the test of the distribution fails when some wrong drafts are accepted") {
  LenientBackend backend(GENERATE(3, 8));
  CHECK(misfit(backend, {.temperature = 1}, {.temperature = 1}) > kMaxMisfit);
}

TEST_CASE("drafting keeps a seed's text, and sharing its noise takes fewer steps") {
  const auto backend = make_backend(GENERATE("reference", "cpu"));
  ToyPair pair(*backend);
  const SampleSettings settings{.temperature = 0.9F, .top_p = 0.95F, .seed = 3};
  const std::vector<TokenId> plain = pair.generate(2000, settings, std::nullopt);
  const auto steps_with = [&](const SampleSettings& draft_settings) {
    pair.num_steps = 0;
    CHECK(pair.generate(2000, settings, draft_settings) == plain);
    return pair.num_steps;
  };
  SampleSettings other_noise = settings;
  other_noise.seed = 4;
  CHECK(steps_with(settings) < 0.7 * steps_with(other_noise));
  CHECK(steps_with(settings) < steps_with({}));
}

// The host backends share this op, so selftest cannot tell whether they have it right.
TEST_CASE("a row is paired with the hidden row of the position before, also after rejected drafts") {
  constexpr int kWidth = 8;
  ReferenceBackend backend(1);
  Rig rig(backend);
  rig.prepare({.max_rows = 40, .max_runs = 2});
  const selftest::Buffer embedded = rig.activation_buffer(kWidth);
  const selftest::Buffer hidden = rig.activation_buffer(kWidth);
  const selftest::Buffer output = rig.activation_buffer(2 * kWidth);
  const PairOp op{embedded.activations(),
                  {hidden.activations(), kWidth, rig.pool(2, sizeof(float) * kWidth * kInvariantRows)},
                  rig.constants(std::vector(kWidth, 2.0F)),
                  0,
                  output.activations()};
  const Table by_position = Random(1).activations(60, kWidth);
  for (const auto& [first_position, num_rows] : {std::pair{0, 37}, {37, 16}, {38, 1}, {39, 4}, {41, 2}, {0, 2}}) {
    StepLayout layout = fresh_runs({num_rows});
    layout.runs[0].slot = 1;
    layout.runs[0].first_position = first_position;
    const Table embeddings = Random(first_position).activations(num_rows, kWidth);
    rig.write(embedded, embeddings);
    rig.write(hidden, by_position.slice(first_position, num_rows));
    rig.run_step(layout, [&] {
      backend.pair_with_previous(op);
      backend.remember(op.hidden);
    });
    const Table got = rig.read(output, num_rows);
    CHECK(got.columns(0, kWidth).values == embeddings.values);
    for (int row = 0; row < num_rows; ++row) {
      std::vector<float> expected(kWidth);
      if (first_position + row > 0) {
        expected = by_position.slice(first_position + row - 1, 1).values;
        float squares = 0;
        for (const float value : expected) squares += value * value;
        for (float& value : expected) value *= 2 / std::sqrt(squares / kWidth);
      }
      CHECK_THAT(got.slice(row, 1).columns(kWidth, kWidth).values, Catch::Matchers::Approx(expected));
    }
  }
}

// With keys of zero every visible token weighs the same, so a value of 1 in a token's own column shows who sees it.
TEST_CASE("a window and a whole run decide which tokens a row sees") {
  constexpr AttentionShape kShape{1, 1, 8};
  const auto backend = make_backend(GENERATE("reference", "cpu"));
  Rig rig(*backend);
  rig.prepare({.max_rows = 8, .draft_attention = kShape});
  const selftest::Buffer queries = rig.activation_buffer(8);
  const selftest::Buffer keys_values = rig.activation_buffer(16);
  const selftest::Buffer output = rig.activation_buffer(8);
  Table entries(8, 16);
  for (int token = 0; token < 8; ++token) entries.row(token)[8 + token] = 1;
  AttentionOp op{
      .shape = kShape, .pages = rig.pool(1, backend->kv_page_bytes(kShape)), .keys_values = keys_values.activations()};
  rig.write(keys_values, entries.slice(0, 4));
  rig.run_step(fresh_runs({4}), [&] { backend->attention(op); });

  StepLayout block = fresh_runs({3});
  block.runs[0].first_position = 4;
  block.is_drafting = true;
  rig.write(keys_values, entries.slice(4, 3));
  rig.write(queries, Table(3, 8));
  op.input = queries.activations();
  op.output = output.activations();
  const auto seen = [&](int window, bool sees_whole_run) {
    op.window = window;
    op.sees_whole_run = sees_whole_run;
    rig.run_step(block, [&] { backend->attention(op); });
    std::string marks;
    for (const float weight : rig.read(output, 3).values) marks += weight > 0 ? 'x' : '.';
    return marks;
  };
  CHECK(seen(0, false) == "xxxxx...xxxxxx..xxxxxxx.");
  CHECK(seen(0, true) == "xxxxxxx.xxxxxxx.xxxxxxx.");
  CHECK(seen(2, false) == "...xx.......xx.......xx.");
  CHECK(seen(2, true) == "...xxxx.....xxx......xx.");
}

TEST_CASE("steps that break the rules for drafts are refused") {
  const auto backend = make_backend(GENERATE("reference", "cpu"));
  Rig rig(*backend);
  constexpr DeltaNetShape kShape{1, 1, 8, 4, 3};
  rig.prepare({.max_rows = 20, .max_outputs = 2, .delta_net = kShape});
  for (const Run& run : {Run{5, 9, 0, 0, 4, 0}, Run{2, 9, 0, 0, 2, 0}, Run{1, 9, 0, 0, 0, 4}, Run{17, 9, 0, 0, 0, 1}}) {
    StepLayout layout = fresh_runs({run.num_rows});
    layout.runs = {run};
    backend->set_step(layout);
    CHECK_THROWS_WITH(backend->delta_net({.shape = kShape}), ContainsSubstring("cannot log"));
  }
  StepLayout layout = fresh_runs({2});
  layout.output_rows = {1};
  backend->set_step(layout);
  CHECK_THROWS_WITH(backend->sample(nullptr, std::vector<SampleRequest>{{{.draft_index = 1}}}),
                    ContainsSubstring("must follow"));
  CHECK_THROWS_WITH(backend->draft({.num_drafts = 3}), ContainsSubstring("too few rows"));
  CHECK_THROWS_WITH(backend->draft({.first_index = kMaxDrafts, .num_drafts = 2}), ContainsSubstring("numbered from 1"));
}

}  // namespace
}  // namespace outrider::kernels
