#include "server/hub/progress.h"

#include <algorithm>
#include <array>
#include <iomanip>
#include <sstream>

namespace outrider::hub {
namespace {

constexpr uint64_t kMinBytesForProgress = 10'000'000;
constexpr int kBarColumns = 24;
constexpr std::chrono::milliseconds kRedrawInterval{100};

}  // namespace

std::string format_bytes(uint64_t num_bytes) {
  constexpr std::array<const char*, 5> kUnits{"B", "kB", "MB", "GB", "TB"};
  auto value = static_cast<double>(num_bytes);
  size_t unit = 0;
  for (; value >= 1000 && unit + 1 < kUnits.size(); ++unit) value /= 1000;
  std::ostringstream text;
  text << std::fixed << std::setprecision(unit == 0 ? 0 : 1) << value << ' ' << kUnits.at(unit);
  return text.str();
}

Progress::Progress(std::ostream& out, bool draw_bar, const std::string& name, uint64_t done_bytes, uint64_t total_bytes)
    : out_(out),
      draw_bar_(draw_bar),
      initial_bytes_(done_bytes),
      total_bytes_(total_bytes),
      shown_percent_(percent(done_bytes)) {
  out_ << "downloading " << name << " (" << format_bytes(total_bytes) << ")"
       << (done_bytes > 0 ? ", resuming at " + format_bytes(done_bytes) : "") << std::endl;
}

Progress::~Progress() {
  if (line_is_open_) out_ << std::endl;
}

int Progress::percent(uint64_t done_bytes) const {
  return total_bytes_ == 0 ? 100 : static_cast<int>(done_bytes * 100 / total_bytes_);
}

std::string Progress::describe(uint64_t done_bytes) const {
  const double elapsed_s = std::max(std::chrono::duration<double>(Clock::now() - start_).count(), 1e-3);
  const auto new_bytes = static_cast<double>(done_bytes - std::min(done_bytes, initial_bytes_));
  const auto bytes_per_s = std::max<uint64_t>(static_cast<uint64_t>(new_bytes / elapsed_s), 1);
  const uint64_t left_s = (total_bytes_ - done_bytes) / bytes_per_s;
  std::ostringstream text;
  text << std::setw(3) << percent(done_bytes) << "%  " << format_bytes(done_bytes) << "  " << format_bytes(bytes_per_s)
       << "/s  " << left_s / 60 << ':' << std::setfill('0') << std::setw(2) << left_s % 60 << " left";
  return text.str();
}

void Progress::update(uint64_t done_bytes) {
  if (total_bytes_ < kMinBytesForProgress) return;
  const int now_percent = percent(done_bytes);
  if (!draw_bar_) {
    if (now_percent / 10 != shown_percent_ / 10) out_ << describe(done_bytes) << std::endl;
  } else if (done_bytes == total_bytes_ || Clock::now() - last_drawn_ >= kRedrawInterval) {
    std::string bar(kBarColumns, '.');
    std::fill_n(bar.begin(), now_percent * kBarColumns / 100, '#');
    out_ << "\r[" << bar << "] " << describe(done_bytes) << "\x1b[K" << std::flush;
    last_drawn_ = Clock::now();
    line_is_open_ = true;
  }
  shown_percent_ = now_percent;
}

}  // namespace outrider::hub
