// Text helpers of the settings' parsers.
#pragma once

#include <string>
#include <string_view>
#include <vector>

namespace outrider::config {

[[nodiscard]] std::string lower_case(std::string_view text);
[[nodiscard]] std::string_view trim(std::string_view text);
[[nodiscard]] std::vector<std::string_view> split_words(std::string_view text);

// Fit for a one-line message: cut short, with control characters escaped.
[[nodiscard]] std::string one_line(std::string_view text);

// The candidate that `typed` is most likely a slip for, or an empty one if none is close.
[[nodiscard]] std::string_view closest_word(std::string_view typed, const std::vector<std::string_view>& candidates);

// Without a byte order mark, and with "\n" as the only end of line.
[[nodiscard]] std::string plain_lines(std::string_view bytes);

}  // namespace outrider::config
