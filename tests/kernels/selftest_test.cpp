#include "kernels/selftest/selftest.h"

#include <cmath>
#include <set>
#include <sstream>

#include "kernels/reference/reference_backend.h"
#include "tests/catch.h"

namespace outrider::kernels {
namespace {

enum class Fault : uint8_t {
  kNone,
  kOneValue,
  kNoOutput,
  kCompanions,
  kOverrun,
  kThrows,
  kRopePairing,
  kStaleState,
  kTopK,
  kWideWindow,
  kCausalBlock,
  kFoldsTooFew,
  kRoundsWhenFolding,
  kDraftNoise,
  kCountsTooFew,
  kNoRejection
};

class FaultyBackend : public ReferenceBackend {
 public:
  explicit FaultyBackend(Fault fault) : ReferenceBackend(1), fault_(fault) {}

  void project(const Matrix& matrix, const float* bias, Activations input, Activations output) override {
    if (fault_ == Fault::kThrows) throw BackendError("out of order");
    if (fault_ == Fault::kNoOutput && step().num_rows() == 3) return;
    ReferenceBackend::project(matrix, bias, input, output);
    float* values = floats(output);
    const int width = padded_width(matrix.spec().num_outputs());
    if (fault_ == Fault::kOneValue && step().num_rows() == 70) row_at(values, 69, width)[5] += 1;
    if (fault_ == Fault::kCompanions && step().num_rows() == 16) values[0] = std::nextafter(values[0], INFINITY);
    if (fault_ == Fault::kOverrun) *row_at(values, step().num_rows(), width) = 0;
  }

  void attention(const AttentionOp& op) override {
    AttentionOp changed = op;
    if (fault_ == Fault::kRopePairing) changed.rope.adjacent_pairs = false;
    if (fault_ == Fault::kWideWindow) ++changed.window;
    if (fault_ == Fault::kCausalBlock) changed.sees_whole_run = false;
    ReferenceBackend::attention(changed);
  }

  void set_step(const StepLayout& layout) override {
    StepLayout changed = layout;
    for (Run& run : changed.runs) run.first_position += fault_ == Fault::kStaleState ? 1 : 0;
    for (Run& run : changed.runs) {
      if (fault_ == Fault::kFoldsTooFew && run.num_accepted_drafts == kMaxDrafts) --run.num_accepted_drafts;
    }
    for (SampleSettings& settings : changed.draft_sampling) settings.draw += fault_ == Fault::kDraftNoise ? 1 : 0;
    ReferenceBackend::set_step(changed);
  }

  void delta_net(const DeltaNetOp& op) override {
    ReferenceBackend::delta_net(op);
    if (fault_ != Fault::kRoundsWhenFolding || step().runs[0].num_accepted_drafts == 0) return;
    *floats(op.output) = std::nextafter(*floats(op.output), INFINITY);
  }

  void sample(float* logits, std::span<const SampleRequest> requests) override {
    std::vector<SampleRequest> changed(requests.begin(), requests.end());
    for (SampleRequest& request : changed) {
      SampleSettings& settings = request.settings;
      if (fault_ == Fault::kCountsTooFew) settings.num_counted_drafts = std::min(settings.num_counted_drafts, 8);
      if (fault_ == Fault::kNoRejection) settings.draft_index = 0;
    }
    ReferenceBackend::sample(logits, changed);
  }

 protected:
  [[nodiscard]] SampleResult sample_row(std::span<float> logits, const SampleRequest& request) const override {
    SampleRequest changed = request;
    if (fault_ == Fault::kTopK && changed.settings.top_k > 0) ++changed.settings.top_k;
    return ReferenceBackend::sample_row(logits, changed);
  }

 private:
  Fault fault_;
};

struct Outcome {
  int num_failed = 0;
  std::string log;
};

Outcome run_with(Fault fault, const std::string& case_filter) {
  const selftest::Subject subject{"faulty", std::make_unique<FaultyBackend>(fault)};
  std::ostringstream log;
  const int num_failed =
      selftest::run({.seed = 7, .case_filter = case_filter, .small = true}, std::span(&subject, 1), log);
  return {num_failed, log.str()};
}

TEST_CASE("the small cases pass on every instruction set") {
  // More threads than most machines have idle, so that the pool is stretched too.
  const selftest::Options options{.seed = 1, .backend = "cpu", .small = true, .num_threads = GENERATE(1, 5)};
  std::ostringstream log;
  const int num_failed = selftest::run(options, selftest::find_subjects(options, log), log);
  INFO(log.str());
  CHECK(num_failed == 0);
}

TEST_CASE("each kind of fault is found, described and replayable") {
  struct Example {
    Fault fault;
    std::string case_name;
    std::string description;
  };
  for (const Example& example : std::vector<Example>{
           {Fault::kOneValue, "project/Q4_K", "bad rows 69 of 70"},
           {Fault::kNoOutput, "project/Q4_K", "609 NaNs"},
           {Fault::kCompanions, "project/Q4_K", "not the same bit for bit"},
           {Fault::kOverrun, "project/Q4_K", "wrote past activations"},
           {Fault::kThrows, "project/Q4_K", "threw: out of order"},
           {Fault::kRopePairing, "attention/head64-group3-adjacent", "step 1 (3@1 16@0): relative L2"},
           {Fault::kStaleState, "delta-net/recurrent", "step 3 (5@4 1@0): relative L2"},
           {Fault::kTopK, "sample/top-k-1000", "the choice is token"},
           {Fault::kWideWindow, "attention/drafter-window-61", "drafter's step 4"},
           {Fault::kCausalBlock, "attention/drafter-window-0", "drafter's step 4"},
           {Fault::kFoldsTooFew, "delta-net/drafts-alone", "+15-"},
           {Fault::kRoundsWhenFolding, "delta-net/drafts-alone", "and plain decoding: 1 of 256 values"},
           {Fault::kDraftNoise, "draft/markov-replayed", "but its logits give"},
           {Fault::kCountsTooFew, "verify/device-penalties", "the choice is token"},
           {Fault::kNoRejection, "verify/host-greedy", "should not stand"},
       }) {
    CHECK(run_with(Fault::kNone, example.case_name).num_failed == 0);
    const Outcome outcome = run_with(example.fault, example.case_name);
    CHECK(outcome.num_failed == 1);
    CHECK_THAT(outcome.log, ContainsSubstring(example.description));
    CHECK_THAT(outcome.log,
               ContainsSubstring("outrider selftest --seed 7 --backend faulty --case " + example.case_name + "\n"));
  }
}

TEST_CASE("a case fails in the same way alone as among others, which still run") {
  const Outcome among = run_with(Fault::kOneValue, "project/Q");
  const std::string alone = run_with(Fault::kOneValue, "project/Q6_K").log;
  const size_t details = alone.find("output of 70 rows");
  REQUIRE(details != std::string::npos);
  CHECK_THAT(among.log, ContainsSubstring(alone.substr(details, alone.find('\n', details) - details)));
  CHECK(among.num_failed == 20);
}

TEST_CASE("names are unique, and one that matches nothing is an error") {
  const std::vector<std::string> names = selftest::case_names({});
  CHECK(std::set(names.begin(), names.end()).size() == names.size());
  CHECK_THROWS_WITH(run_with(Fault::kNone, "nonesuch"), ContainsSubstring("no case matches 'nonesuch'"));
  std::ostringstream log;
  CHECK_THROWS_WITH(selftest::find_subjects({.backend = "abacus"}, log), ContainsSubstring("cpu-portable"));
}

}  // namespace
}  // namespace outrider::kernels
