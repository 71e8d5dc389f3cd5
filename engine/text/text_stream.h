// Turns the bytes of generated tokens into text that is safe to show.
#pragma once

#include <cstddef>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

namespace outrider::engine {

// However the bytes are cut up, the results join to the same text. Each is valid UTF-8, with U+FFFD for invalid bytes.
// The text ends before the stop string that is completed first; of two that end together, before the longer.
class TextStream {
 public:
  // Stop strings that are empty or not UTF-8 are ignored.
  explicit TextStream(std::vector<std::string> stop_strings = {});

  // Holds back an unfinished character and any tail that may begin a stop string. After a match it returns nothing.
  [[nodiscard]] std::string push(std::string_view bytes);
  // What is still held back, once no more bytes will come.
  [[nodiscard]] std::string finish();

  // The stop string that ended the text, if one did.
  [[nodiscard]] const std::optional<std::string>& matched_stop() const { return matched_stop_; }

 private:
  // Knuth-Morris-Pratt, so that a byte costs the same however long the stop string is.
  struct Matcher {
    std::string text;
    std::vector<size_t> fallback;  // [n]: the longest proper prefix of text's first n bytes that also ends them
    size_t num_matched = 0;

    [[nodiscard]] size_t advance(size_t length, char byte) const;
  };

  std::string release(std::string_view text);

  std::vector<Matcher> matchers_;
  std::string unfinished_character_;
  std::string held_;
  std::optional<std::string> matched_stop_;
};

}  // namespace outrider::engine
