// A string that remembers which of its bytes came from the request.
#pragma once

#include <span>
#include <string_view>

#include "engine/text/byte_range.h"
#include "server/chat/jinja/budget.h"

namespace outrider::jinja {

class Text {
 public:
  Text() = default;
  explicit Text(std::string_view bytes, bool is_input = false) { append(bytes, is_input); }

  [[nodiscard]] std::string_view view() const { return bytes_; }
  [[nodiscard]] size_t size() const { return bytes_.size(); }
  [[nodiscard]] bool empty() const { return bytes_.empty(); }
  // In order; no two touch.
  [[nodiscard]] std::span<const engine::ByteRange> input_ranges() const { return input_ranges_; }
  [[nodiscard]] bool is_input(size_t position) const;

  // `other` is not this text.
  Text& append(std::string_view bytes, bool is_input = false);
  Text& append(const Text& other) { return append(other, 0, other.size()); }
  Text& append(const Text& other, size_t begin, size_t end);
  [[nodiscard]] Text part(size_t begin, size_t end) const;

 private:
  void mark_input(size_t begin, size_t end);

  std::basic_string<char, std::char_traits<char>, Metered<char>> bytes_;
  MeteredVector<engine::ByteRange> input_ranges_;
};

}  // namespace outrider::jinja
