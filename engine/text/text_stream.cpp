#include "engine/text/text_stream.h"

#include <algorithm>
#include <utility>

#include "engine/text/utf8.h"

namespace outrider::engine {

size_t TextStream::Matcher::advance(size_t length, char byte) const {
  while (length > 0 && text[length] != byte) length = fallback[length];
  return text[length] == byte ? length + 1 : 0;
}

TextStream::TextStream(std::vector<std::string> stop_strings) {
  for (std::string& stop : stop_strings) {
    // Half a character could match inside a whole one, and the text before it would not be valid.
    if (stop.empty() || !is_valid_utf8(stop)) continue;
    Matcher matcher{.text = std::move(stop)};
    matcher.fallback.assign(matcher.text.size() + 1, 0);
    for (size_t n = 1; n < matcher.text.size(); ++n) {
      matcher.fallback[n + 1] = matcher.advance(matcher.fallback[n], matcher.text[n]);
    }
    matchers_.push_back(std::move(matcher));
  }
  std::ranges::stable_sort(matchers_, std::greater{}, [](const Matcher& matcher) { return matcher.text.size(); });
}

std::string TextStream::push(std::string_view bytes) {
  if (matched_stop_) return {};
  std::string pending = std::exchange(unfinished_character_, {}).append(bytes);
  if (pending.empty()) return {};
  if (const Utf8Character last = last_character(pending); last.status == Utf8Character::Status::kUnfinished) {
    unfinished_character_ = pending.substr(pending.size() - last.num_bytes);
    pending.resize(pending.size() - last.num_bytes);
  }
  return release(replace_invalid_utf8(pending));
}

std::string TextStream::finish() {
  if (matched_stop_) return {};
  const std::string text = release(replace_invalid_utf8(std::exchange(unfinished_character_, {})));
  for (Matcher& matcher : matchers_) matcher.num_matched = 0;
  return text + std::exchange(held_, {});
}

std::string TextStream::release(std::string_view text) {
  for (const char byte : text) {
    held_ += byte;
    for (Matcher& matcher : matchers_) {
      matcher.num_matched = matcher.advance(matcher.num_matched, byte);
      if (matcher.num_matched == matcher.text.size()) {
        matched_stop_ = matcher.text;
        held_.resize(held_.size() - matcher.text.size());
        return std::exchange(held_, {});
      }
    }
  }
  size_t num_held = 0;
  for (const Matcher& matcher : matchers_) num_held = std::max(num_held, matcher.num_matched);
  std::string safe = held_.substr(0, held_.size() - num_held);
  held_.erase(0, safe.size());
  return safe;
}

}  // namespace outrider::engine
