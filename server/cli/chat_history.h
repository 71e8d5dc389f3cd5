// The conversation of `outrider chat`: what it sends, and what it makes of the replies.
#pragma once

#include <functional>
#include <string>
#include <string_view>
#include <vector>

#include "server/cli/chat_link.h"

namespace outrider::cli {

struct ChatListener {
  std::function<void(std::string_view)> on_reasoning;  // each with the next piece, which is not empty
  std::function<void(std::string_view)> on_answer;
  std::function<bool()> is_stopped;
};

class ChatHistory {
 public:
  // The link and the settings must outlive it. The settings' sampling and reasoning go into each request.
  ChatHistory(ChatLink& link, const config::ServerSettings& settings, std::string system_prompt)
      : link_(link), settings_(settings), system_prompt_(std::move(system_prompt)) {}

  // Returns the reply's finish_reason, which is empty if it was stopped. A turn is remembered as far as it was
  // answered; one with no answer, or that throws std::runtime_error, is forgotten.
  std::string ask(const std::string& question, const ChatListener& listener);
  void clear() { turns_.clear(); }

 private:
  struct Turn {
    std::string question;
    std::string reasoning;
    std::string answer;
    std::string finish_reason;
  };

  [[nodiscard]] std::string request_body(const std::string& question) const;
  static void read_event_line(std::string_view line, const ChatListener& listener, Turn& turn);

  ChatLink& link_;
  const config::ServerSettings& settings_;
  std::string system_prompt_;
  std::vector<Turn> turns_;
};

}  // namespace outrider::cli
