// One run of one case: its random numbers, its backends, and what was found.
#pragma once

#include <string>

#include "kernels/selftest/rig.h"
#include "kernels/selftest/selftest.h"

namespace outrider::kernels::selftest {

[[gnu::format(printf, 1, 2)]] std::string formatted(const char* format, ...);

// The largest error that a row may have, by the arithmetic that computed it. A row's error is the L2 norm of the
// difference over that of the expected row, or more if a single value is far out. Each limit is three to five times
// what rounding should cause, and a wrong index or a dropped term causes errors near 1.
struct Tolerance {
  // Only the order of sums and the last bits of exp differ.
  double fp32 = 0;
  // The CPU rounds the input of a quantised matrix to steps of 1/127 of the largest of 32 values. For normal values
  // that is about 2.3 deviations, so the error is 2.3 / 127 / sqrt(12) = 5e-3.
  double int8 = 0;
  // Each rounding to FP16 errs by about 2e-4, and a product has several: scale, minimum, weight and output.
  double fp16 = 0;

  [[nodiscard]] constexpr Tolerance times(double factor) const { return {fp32 * factor, int8 * factor, fp16 * factor}; }
  // The same for an op whose matrices leave the CPU nothing to round.
  [[nodiscard]] constexpr Tolerance unquantized() const { return {fp32, fp32, fp16}; }
  [[nodiscard]] double limit(const Backend& backend) const;
};

inline constexpr Tolerance kProductTolerance{.fp32 = 2e-5, .int8 = 1.6e-2, .fp16 = 2.5e-3};

struct Verdict {
  double error = 0;  // of the comparison that came nearest to its limit
  double limit = 0;
  double seconds = 0;
  std::vector<std::string> failures;
  std::string passed;  // the labels of the other comparisons

  void note_error(double found, double allowed);
  void expect_close(const std::string& label, const Table& got, const Table& expected, double allowed);
  void expect_same_bits(const std::string& label, const Table& got, const Table& expected);
  void expect_same_sample(const std::string& label, const SampleResult& got, const SampleResult& expected,
                          bool has_logprobs);
};

class Trial {
 public:
  Trial(uint64_t seed, Backend& reference, std::span<const Subject* const> subjects, ThreadPool& pool)
      : random_(seed), reference_(reference), subjects_(subjects), pool_(pool), verdicts_(subjects.size()) {}

  [[nodiscard]] Random& random() { return random_; }
  [[nodiscard]] Backend& reference() const { return reference_; }
  [[nodiscard]] const Verdict& verdict(size_t subject) const { return verdicts_.at(subject); }
  [[nodiscard]] RandomMatrix matrix(const MatrixSpec& spec, float gain = 1) { return {spec, random_, pool_, gain}; }

  // Each subject draws the same random numbers. An exception fails that subject alone.
  void for_each_subject(const std::function<void(Rig&, Verdict&)>& check);

 private:
  Random random_;
  Backend& reference_;
  std::span<const Subject* const> subjects_;
  ThreadPool& pool_;
  std::vector<Verdict> verdicts_;
};

}  // namespace outrider::kernels::selftest
