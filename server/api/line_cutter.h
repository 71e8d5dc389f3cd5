// Ends a completion at a line, as editors ask of /infill.
#pragma once

#include <chrono>
#include <optional>
#include <string>

namespace outrider::server::api {

// Zero turns each off.
struct LineLimits {
  int min_indent = 0;                     // n_indent: blanks that each line but the first must begin with
  std::chrono::milliseconds max_time{0};  // t_max_predict_ms: from the first text, after which a line's end is the end
};

class LineCutter {
 public:
  explicit LineCutter(const LineLimits& limits) : limits_(limits) {}

  // The start of the text that is within the limits.
  [[nodiscard]] std::string pass(std::string text, std::chrono::steady_clock::time_point now);
  [[nodiscard]] bool has_cut() const { return has_cut_; }

 private:
  LineLimits limits_;
  std::optional<std::chrono::steady_clock::time_point> start_;
  std::optional<int> indent_;  // so far, while a line other than the first has only blanks
  bool has_cut_ = false;
};

}  // namespace outrider::server::api
