#include "server/chat/json_scanner.h"

#include <algorithm>

namespace outrider::server::chat {
namespace {

bool is_among(char byte, std::string_view set) { return set.find(byte) != std::string_view::npos; }

bool is_json_number(std::string_view text) {
  const auto take = [&](std::string_view set) {
    const bool is_next = !text.empty() && is_among(text[0], set);
    if (is_next) text.remove_prefix(1);
    return is_next;
  };
  const auto take_digits = [&] {
    const size_t num_digits = std::min(text.find_first_not_of("0123456789"), text.size());
    text.remove_prefix(num_digits);
    return num_digits > 0;
  };
  take("-");
  if (!take("0") && !take_digits()) return false;
  if (take(".") && !take_digits()) return false;
  if (!take("eE")) return text.empty();
  take("+-");
  return take_digits() && text.empty();
}

}  // namespace

bool JsonScanner::push(char byte) {
  state_ = next(byte);
  return state_ != State::kFailed;
}

bool JsonScanner::push(std::string_view bytes) {
  return std::ranges::all_of(bytes, [this](char byte) { return push(byte); });
}

JsonScanner::State JsonScanner::next(char byte) {
  if (is_in_string()) return in_string(byte);
  if (state_ == State::kWord) {
    if (byte != rest_of_word_[0]) return State::kFailed;
    rest_of_word_.remove_prefix(1);
    return rest_of_word_.empty() ? State::kAfterValue : State::kWord;
  }
  if (state_ == State::kNumber) {
    if (is_among(byte, "0123456789+-.eE")) {
      number_ += byte;
      return State::kNumber;
    }
    state_ = is_json_number(number_) ? State::kAfterValue : State::kFailed;
  }
  if (state_ == State::kFailed || is_among(byte, " \t\n\r")) return state_;
  const bool may_close = state_ == State::kFirstKey || state_ == State::kFirstValue;
  if (state_ == State::kAfterValue || (may_close && byte == open_.back().closer)) return after_value(byte);
  if (expects_value()) return begin_value(byte);
  is_key_ = true;
  if (expects_key()) return byte == '"' ? State::kString : State::kFailed;
  if (byte != ':') return State::kFailed;
  max_members_ = std::max(max_members_, ++open_.back().num_members);
  return State::kValue;
}

JsonScanner::State JsonScanner::begin_value(char byte) {
  is_key_ = false;
  if (byte == '"') return State::kString;
  if (byte == '{' || byte == '[') {
    open_.push_back({.closer = byte == '{' ? '}' : ']'});
    max_depth_ = std::max(max_depth_, open_.size());
    return byte == '{' ? State::kFirstKey : State::kFirstValue;
  }
  for (const std::string_view word : {"true", "false", "null"}) {
    rest_of_word_ = word.substr(1);
    if (byte == word[0]) return State::kWord;
  }
  number_.assign(1, byte);
  return is_among(byte, "-0123456789") ? State::kNumber : State::kFailed;
}

JsonScanner::State JsonScanner::after_value(char byte) {
  if (open_.empty()) return State::kFailed;
  if (byte == ',') return open_.back().closer == '}' ? State::kKey : State::kValue;
  if (byte != open_.back().closer) return State::kFailed;
  open_.pop_back();
  return State::kAfterValue;
}

JsonScanner::State JsonScanner::in_string(char byte) {
  if (state_ == State::kEscape) {
    num_hex_digits_ = 0;
    if (byte == 'u') return State::kHexDigits;
    return is_among(byte, "\"\\/bfnrt") ? State::kString : State::kFailed;
  }
  if (state_ == State::kHexDigits) {
    if (!is_among(byte, "0123456789abcdefABCDEF")) return State::kFailed;
    return ++num_hex_digits_ == 4 ? State::kString : State::kHexDigits;
  }
  if (byte == '"') return is_key_ ? State::kColon : State::kAfterValue;
  if (byte == '\\') return State::kEscape;
  return static_cast<unsigned char>(byte) < 0x20 ? State::kFailed : State::kString;
}

void append_escaped(std::string& json, char byte) {
  constexpr std::string_view kHexDigits = "0123456789abcdef";
  const auto code = static_cast<unsigned char>(byte);
  if (const size_t index = std::string_view("\"\\\n\r\t").find(byte); index != std::string_view::npos) {
    json += {'\\', "\"\\nrt"[index]};
  } else if (code < 0x20) {
    json += {'\\', 'u', '0', '0', kHexDigits[code / 16], kHexDigits[code % 16]};
  } else {
    json += byte;
  }
}

}  // namespace outrider::server::chat
