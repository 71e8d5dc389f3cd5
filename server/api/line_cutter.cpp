#include "server/api/line_cutter.h"

namespace outrider::server::api {

std::string LineCutter::pass(std::string text, std::chrono::steady_clock::time_point now) {
  if (!start_) start_ = now;
  const bool is_late = limits_.max_time.count() > 0 && now - *start_ > limits_.max_time;
  size_t length = 0;
  for (; length < text.size() && !has_cut_; ++length) {
    const char byte = text[length];
    if (indent_ && (byte == ' ' || byte == '\t')) {
      ++*indent_;
    } else if (indent_ && *indent_ < limits_.min_indent) {
      has_cut_ = true;
      break;
    } else if (byte == '\n') {
      indent_ = 0;
      has_cut_ = is_late;
    } else {
      indent_.reset();
    }
  }
  text.resize(length);
  return text;
}

}  // namespace outrider::server::api
