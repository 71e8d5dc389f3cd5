#include "server/cli/chat_terminal.h"

#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <cstdlib>
#include <iostream>
#include <utility>

#include "server/service/log_line.h"

namespace outrider::cli {
namespace {

std::atomic<bool> was_interrupted = false;

// A carriage return is dropped, since it either ends a line or would overwrite one.
std::string harmless(std::string_view text) {
  std::string result;
  while (!text.empty()) {
    const size_t end = std::min(text.find_first_of("\n\t\r"), text.size());
    result += server::as_one_line(text.substr(0, end));
    if (end < text.size() && text[end] != '\r') result += text[end];
    text.remove_prefix(std::min(end + 1, text.size()));
  }
  return result;
}

bool shows_styles() {
  const char* terminal = std::getenv("TERM");
  return isatty(STDERR_FILENO) == 1 && std::getenv("NO_COLOR") == nullptr && terminal != nullptr &&
         std::string_view(terminal) != "dumb";
}

}  // namespace

ChatTerminal::ChatTerminal() : is_interactive_(isatty(STDIN_FILENO) == 1), dims_reasoning_(shows_styles()) {}

std::optional<std::string> ChatTerminal::read_message() {
  constexpr std::string_view kByteOrderMark = "\xEF\xBB\xBF";
  std::string message;
  for (std::string line;;) {
    if (is_interactive_) std::cerr << (message.empty() ? "\n> " : "  ");
    if (!std::getline(std::cin, line)) break;
    if (std::exchange(is_first_line_, false) && line.starts_with(kByteOrderMark)) line.erase(0, kByteOrderMark.size());
    if (line.ends_with('\r')) line.pop_back();
    if (!line.ends_with('\\')) return message + line;
    line.back() = '\n';
    message += line;
  }
  if (is_interactive_) std::cerr << '\n';
  return message.empty() ? std::nullopt : std::optional(message);
}

// Each piece ends its own style, so that none is left on if the program is killed.
void ChatTerminal::show_reasoning(std::string_view piece) {
  begin(Part::kReasoning);
  std::cerr << (dims_reasoning_ ? "\x1b[2m" + harmless(piece) + "\x1b[0m" : harmless(piece));
}

void ChatTerminal::show_answer(std::string_view piece) {
  begin(Part::kAnswer);
  std::cout << harmless(piece) << std::flush;
}

void ChatTerminal::end_reply() { begin(Part::kNone); }

void ChatTerminal::show_note(std::string_view text) {
  end_reply();
  std::cerr << harmless(text) << '\n';
}

void ChatTerminal::begin(Part part) {
  if (part == part_) return;
  if (part_ == Part::kReasoning) std::cerr << "\n[end of reasoning]\n";
  if (part_ == Part::kAnswer) std::cout << '\n' << std::flush;
  if (part == Part::kReasoning) std::cerr << "[reasoning]\n";
  part_ = part;
}

InterruptWatch::InterruptWatch() {
  was_interrupted = false;
  struct sigaction action {};
  action.sa_handler = [](int /*signal*/) { was_interrupted = true; };
  action.sa_flags = SA_RESTART | SA_RESETHAND;
  sigaction(SIGINT, &action, &previous_);
}

InterruptWatch::~InterruptWatch() { sigaction(SIGINT, &previous_, nullptr); }

bool InterruptWatch::has_come() { return was_interrupted; }

}  // namespace outrider::cli
