// The way from `outrider chat` to a model. Both kinds speak /v1/chat/completions, so a chat is the same with either.
#pragma once

#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <string_view>

#include "config/engine_settings.h"
#include "config/server_settings.h"

namespace outrider::cli {

struct ChatRefusal {
  int status = 0;
  std::string body;
};

struct ChatExchange {
  std::string body;                                 // asks for a stream
  std::function<void(std::string_view)> on_events;  // with the stream's bytes, cut anywhere
  std::function<bool()> is_stopped;                 // asked at least once a second; true abandons the reply
};

class ChatLink {
 public:
  ChatLink() = default;
  ChatLink(const ChatLink&) = delete;
  ChatLink& operator=(const ChatLink&) = delete;
  virtual ~ChatLink() = default;

  // Returns when the stream has ended or been stopped. Throws std::runtime_error if the model cannot be reached.
  [[nodiscard]] virtual std::optional<ChatRefusal> post(const ChatExchange& exchange) = 0;
};

// Loads the model into this process. It opens no socket.
std::unique_ptr<ChatLink> link_to_model(const config::EngineSettings& engine, const config::ServerSettings& settings);
// `url` is a server's root, with or without /v1. `key` may be empty.
std::unique_ptr<ChatLink> link_to_server(const std::string& url, const std::string& key);

}  // namespace outrider::cli
