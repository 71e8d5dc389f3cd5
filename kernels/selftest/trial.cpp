#include "kernels/selftest/trial.h"

#include <algorithm>
#include <array>
#include <bit>
#include <chrono>
#include <cmath>
#include <cstdarg>
#include <cstdio>

namespace outrider::kernels::selftest {
namespace {

// One value may be this many times further out than the row's limit. Rounding errors have tails, but a single wrong
// value in a wide row would hardly move the row's norm.
constexpr double kOutlierAllowance = 8;

// Absolute: an FP32 sum over the vocabulary, and a subtraction of values near 20.
constexpr double kLogprobLimit = 1e-4;

struct RowError {
  double error = 0;  // infinite if the row has a NaN
  int worst_column = 0;
  int num_nans = 0;
  double squared_difference = 0;
  double squared_expected = 0;
};

RowError compare_row(std::span<const float> got, std::span<const float> expected) {
  RowError result;
  for (const double value : expected) result.squared_expected += value * value;
  const double typical = std::sqrt(result.squared_expected / static_cast<double>(expected.size())) + 1e-30;
  double worst = 0;
  for (size_t i = 0; i < got.size(); ++i) {
    double difference = std::abs(got[i] - expected[i]);
    if (std::isnan(difference)) {
      ++result.num_nans;
      difference = INFINITY;
    } else {
      result.squared_difference += difference * difference;
    }
    const double size = typical + std::abs(expected[i]);
    if (difference > worst * size) {
      worst = difference / size;
      result.worst_column = static_cast<int>(i);
    }
  }
  const double norm_error = std::sqrt(result.squared_difference / static_cast<double>(got.size())) / typical;
  result.error = result.num_nans > 0 ? INFINITY : std::max(norm_error, worst / kOutlierAllowance);
  return result;
}

// "0-3,7", cut short if it is long.
std::string as_ranges(const std::vector<int>& numbers) {
  std::string text;
  for (size_t first = 0; first < numbers.size();) {
    if (text.size() > 48) return text + ",...";
    size_t last = first;
    while (last + 1 < numbers.size() && numbers[last + 1] == numbers[last] + 1) ++last;
    text += formatted("%s%d", first > 0 ? "," : "", numbers[first]);
    if (last > first) text += formatted("-%d", numbers[last]);
    first = last + 1;
  }
  return text;
}

std::vector<int> bad_columns(std::span<const float> got, std::span<const float> expected, double margin) {
  std::vector<int> columns;
  for (size_t i = 0; i < got.size(); ++i) {
    if (!(std::abs(got[i] - expected[i]) <= margin)) columns.push_back(static_cast<int>(i));
  }
  return columns;
}

}  // namespace

std::string formatted(const char* format, ...) {
  std::array<char, 512> text{};
  va_list arguments;
  va_start(arguments, format);
  std::vsnprintf(text.data(), text.size(), format, arguments);  // NOLINT(clang-analyzer-valist.Uninitialized)
  va_end(arguments);
  return text.data();
}

double Tolerance::limit(const Backend& backend) const {
  if (backend.activation_type() == DType::kF16) return fp16;
  return backend.info().backend == "cpu" ? int8 : fp32;
}

void Verdict::note_error(double found, double allowed) {
  if (limit == 0 || found / allowed > error / limit) {
    error = found;
    limit = allowed;
  }
}

void Verdict::expect_close(const std::string& label, const Table& got, const Table& expected, double allowed) {
  RowError worst;
  RowError total;
  int worst_row = 0;
  std::vector<int> bad_rows;
  for (int row = 0; row < expected.num_rows; ++row) {
    const RowError found = compare_row(got.row(row), expected.row(row));
    total.num_nans += found.num_nans;
    total.squared_difference += found.squared_difference;
    total.squared_expected += found.squared_expected;
    if (found.error > allowed) bad_rows.push_back(row);
    if (found.error > worst.error) {
      worst = found;
      worst_row = row;
    }
  }
  note_error(worst.error, allowed);
  if (bad_rows.empty()) {
    if (passed.size() < 300) passed += (passed.empty() ? "" : "; ") + label;
    return;
  }
  const double margin = 4 * allowed * std::sqrt(worst.squared_expected / expected.width);
  const std::vector<int> columns = bad_columns(got.row(worst_row), expected.row(worst_row), margin);
  failures.push_back(label +
                     formatted(": relative L2 %.1e, %d NaNs, bad rows %s of %d; row %d has error %.1e, %zu of %d "
                               "columns bad (%s); column %d is %.6g, expected %.6g",
                               std::sqrt(total.squared_difference / total.squared_expected), total.num_nans,
                               as_ranges(bad_rows).c_str(), expected.num_rows, worst_row, worst.error, columns.size(),
                               expected.width, as_ranges(columns).c_str(), worst.worst_column,
                               got.row(worst_row)[worst.worst_column], expected.row(worst_row)[worst.worst_column]));
}

void Verdict::expect_same_bits(const std::string& label, const Table& got, const Table& expected) {
  size_t num_different = 0;
  size_t first = 0;
  for (size_t i = 0; i < expected.values.size(); ++i) {
    const bool same = std::bit_cast<uint32_t>(got.values.at(i)) == std::bit_cast<uint32_t>(expected.values[i]);
    if (!same && num_different++ == 0) first = i;
  }
  if (num_different == 0) return;
  failures.push_back(label + formatted(": %zu of %zu values are not the same bit for bit; row %zu column %zu is %.9g "
                                       "against %.9g",
                                       num_different, expected.values.size(), first / expected.width,
                                       first % expected.width, got.values[first], expected.values[first]));
}

void Verdict::expect_same_sample(const std::string& label, const SampleResult& got, const SampleResult& expected,
                                 bool has_logprobs) {
  const auto agrees = [&](const std::string& what, const TokenLogprob& a, const TokenLogprob& b) {
    const double difference = !has_logprobs || a.logprob == b.logprob ? 0 : std::abs(a.logprob - b.logprob);
    note_error(difference, kLogprobLimit);
    if (a.token == b.token && difference <= kLogprobLimit) return true;
    failures.push_back(formatted("%s: %s is token %d with logprob %.6f, expected %d with %.6f", label.c_str(),
                                 what.c_str(), a.token, a.logprob, b.token, b.logprob));
    return false;
  };
  if (!agrees("the choice", got.chosen, expected.chosen)) return;
  if (got.top.size() != expected.top.size()) {
    failures.push_back(label + formatted(": %zu top tokens, expected %zu", got.top.size(), expected.top.size()));
    return;
  }
  for (size_t rank = 0; rank < got.top.size(); ++rank) {
    if (!agrees("rank " + std::to_string(rank), got.top[rank], expected.top[rank])) return;
  }
}

void Trial::for_each_subject(const std::function<void(Rig&, Verdict&)>& check) {
  const Random at_start = random_;
  for (size_t i = 0; i < subjects_.size(); ++i) {
    Verdict& verdict = verdicts_[i];
    random_ = at_start;
    const auto start = std::chrono::steady_clock::now();
    try {
      Rig rig(*subjects_[i]->backend);
      check(rig, verdict);
      for (const std::string& name : rig.overrun_allocations()) verdict.failures.push_back("wrote past " + name);
    } catch (const std::exception& error) {
      verdict.failures.insert(verdict.failures.begin(), std::string("threw: ") + error.what());
    }
    verdict.seconds += std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count();
  }
}

}  // namespace outrider::kernels::selftest
