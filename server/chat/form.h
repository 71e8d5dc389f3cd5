// Finds a marker at the start of a text that is still arriving.
#pragma once

#include <cstddef>
#include <cstdint>
#include <span>
#include <string_view>

#include "server/chat/reply_plan.h"

namespace outrider::server::chat {

// No marker is longer. This bounds what is held back, and so the work for each byte.
inline constexpr size_t kMaxMarkerBytes = 512;
inline constexpr size_t kMaxToolNameBytes = 256;

struct FormMatch {
  enum class Status : uint8_t { kNone, kPartial, kFull };  // partial: the text ends where more could complete it

  Status status = Status::kNone;
  size_t num_bytes = 0;
  const Tool* tool = nullptr;  // that the form named, if it did
};

[[nodiscard]] inline bool is_space(char byte) { return byte == ' ' || (byte >= '\t' && byte <= '\r'); }

// A form is literal text, but for three signs:
//   ^  any white space, or none
//   *  the name of one of the tools
//   ~  the end of a word, and then anything up to the rest of the form, which is literal
// A result other than kPartial stays the same however the text goes on.
[[nodiscard]] FormMatch match_form(std::string_view form, std::string_view text, std::span<const Tool> tools = {});

}  // namespace outrider::server::chat
