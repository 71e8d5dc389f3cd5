// Checks a JSON value as its bytes arrive. The JSON library can only read a whole text.
#pragma once

#include <cstddef>
#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

namespace outrider::server::chat {

class JsonScanner {
 public:
  // False if no JSON text goes on with this byte, and from then on. Bytes past ASCII are taken to be valid UTF-8.
  bool push(char byte);
  bool push(std::string_view bytes);

  // A number with nothing around it is complete only once white space follows.
  [[nodiscard]] bool is_complete() const { return state_ == State::kAfterValue && open_.empty(); }
  [[nodiscard]] bool expects_key() const { return state_ == State::kKey || state_ == State::kFirstKey; }
  [[nodiscard]] bool expects_value() const { return state_ == State::kValue || state_ == State::kFirstValue; }
  [[nodiscard]] bool is_in_string() const { return state_ >= State::kString; }
  [[nodiscard]] size_t depth() const { return open_.size(); }
  // The greatest so far.
  [[nodiscard]] size_t max_depth() const { return max_depth_; }
  [[nodiscard]] size_t max_members() const { return max_members_; }

 private:
  enum class State : uint8_t {
    kFailed,
    kValue,
    kFirstValue,
    kKey,
    kFirstKey,
    kColon,
    kAfterValue,
    kWord,
    kNumber,
    kString,
    kEscape,
    kHexDigits
  };
  struct Container {
    char closer = 0;
    size_t num_members = 0;
  };

  State next(char byte);
  State begin_value(char byte);
  State after_value(char byte);
  State in_string(char byte);

  State state_ = State::kValue;
  std::vector<Container> open_;
  bool is_key_ = false;
  std::string_view rest_of_word_;
  std::string number_;
  int num_hex_digits_ = 0;
  size_t max_depth_ = 0;
  size_t max_members_ = 0;
};

// Appends a byte of a string as JSON writes it.
void append_escaped(std::string& json, char byte);

}  // namespace outrider::server::chat
