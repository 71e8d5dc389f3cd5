// The user's side of `outrider chat`. Answers alone go to the standard output, so that a pipe gets nothing else.
#pragma once

#include <csignal>
#include <cstdint>
#include <optional>
#include <string>
#include <string_view>

namespace outrider::cli {

// Whatever it shows has its control characters spelled out, but for line feeds and tabs.
class ChatTerminal {
 public:
  ChatTerminal();

  // Whether a person types the messages.
  [[nodiscard]] bool is_interactive() const { return is_interactive_; }
  // A line, joined to the next if it ends in a backslash. Nothing at the end of the input.
  [[nodiscard]] std::optional<std::string> read_message();

  void show_reasoning(std::string_view piece);
  void show_answer(std::string_view piece);
  void end_reply();
  void show_note(std::string_view text);

 private:
  enum class Part : uint8_t { kNone, kReasoning, kAnswer };

  void begin(Part part);

  bool is_interactive_;
  bool dims_reasoning_;
  bool is_first_line_ = true;
  Part part_ = Part::kNone;
};

// While one lives, a first Ctrl-C is noted. At other times, and the second time, it ends the program as usual.
class InterruptWatch {
 public:
  InterruptWatch();
  InterruptWatch(const InterruptWatch&) = delete;
  InterruptWatch& operator=(const InterruptWatch&) = delete;
  ~InterruptWatch();

  [[nodiscard]] static bool has_come();

 private:
  struct sigaction previous_ {};
};

}  // namespace outrider::cli
