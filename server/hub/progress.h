// Shows how far a download has come.
#pragma once

#include <chrono>
#include <cstdint>
#include <iosfwd>
#include <string>

namespace outrider::hub {

// Such as "16.5 GB".
std::string format_bytes(uint64_t num_bytes);

// A bar that is redrawn in place, or else a line for each tenth of a large file.
class Progress {
 public:
  Progress(std::ostream& out, bool draw_bar, const std::string& name, uint64_t done_bytes, uint64_t total_bytes);
  Progress(const Progress&) = delete;
  Progress& operator=(const Progress&) = delete;
  ~Progress();

  void update(uint64_t done_bytes);

 private:
  using Clock = std::chrono::steady_clock;

  [[nodiscard]] int percent(uint64_t done_bytes) const;
  [[nodiscard]] std::string describe(uint64_t done_bytes) const;

  std::ostream& out_;
  bool draw_bar_;
  uint64_t initial_bytes_;
  uint64_t total_bytes_;
  Clock::time_point start_ = Clock::now();
  Clock::time_point last_drawn_;
  int shown_percent_;
  bool line_is_open_ = false;
};

}  // namespace outrider::hub
