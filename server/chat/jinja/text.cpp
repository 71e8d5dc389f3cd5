#include "server/chat/jinja/text.h"

#include <algorithm>

namespace outrider::jinja {
namespace {

auto first_ending_after(std::span<const engine::ByteRange> ranges, size_t position) {
  return std::partition_point(ranges.begin(), ranges.end(), [=](const auto& range) { return range.end <= position; });
}

}  // namespace

bool Text::is_input(size_t position) const {
  const auto range = first_ending_after(input_ranges(), position);
  return range != input_ranges().end() && range->begin <= position;
}

Text& Text::append(std::string_view bytes, bool is_input) {
  if (is_input) mark_input(size(), size() + bytes.size());
  bytes_ += bytes;
  return *this;
}

Text& Text::append(const Text& other, size_t begin, size_t end) {
  const auto ranges = other.input_ranges();
  for (auto range = first_ending_after(ranges, begin); range != ranges.end() && range->begin < end; ++range) {
    mark_input(size() + std::max(range->begin, begin) - begin, size() + std::min(range->end, end) - begin);
  }
  bytes_ += other.view().substr(begin, end - begin);
  return *this;
}

Text Text::part(size_t begin, size_t end) const {
  Text result;
  result.append(*this, begin, end);
  return result;
}

void Text::mark_input(size_t begin, size_t end) {
  if (begin == end) return;
  if (!input_ranges_.empty() && input_ranges_.back().end == begin) {
    input_ranges_.back().end = end;
  } else {
    input_ranges_.push_back({begin, end});
  }
}

}  // namespace outrider::jinja
