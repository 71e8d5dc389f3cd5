#include <chrono>
#include <condition_variable>
#include <mutex>

#include "engine/loaded_model.h"
#include "server/api/routes.h"
#include "server/api/service.h"
#include "server/cli/chat_link.h"
#include "speculative/drafters.h"
#include "speculative/policy_setup.h"

namespace outrider::cli {
namespace {

std::unique_ptr<engine::Engine> load_and_start(const config::EngineSettings& settings) {
  const auto model = engine::load_model(settings, {.find_drafter = speculative::find_drafter});
  // A failure of the device reaches the chat as the error of its reply.
  return engine::start_engine(model, {}, speculative::prepare_drafting(*model, settings.draft));
}

class LocalLink final : public ChatLink {
 public:
  LocalLink(const config::EngineSettings& engine_settings, const config::ServerSettings& settings)
      : engine_(load_and_start(engine_settings)), service_(*engine_, engine_settings, settings) {}

  std::optional<ChatRefusal> post(const ChatExchange& exchange) override {
    namespace http = server::http;
    static constexpr server::api::Route kRoute{"POST", "/v1/chat/completions", server::api::post_chat_completions};
    const http::Request request{.method = "POST", .path = std::string(kRoute.path), .body = exchange.body};
    const http::Reply reply = server::api::serve_route(kRoute, service_, request, wake_);
    if (const auto* response = std::get_if<http::Response>(&reply))
      return ChatRefusal{response->status, response->body};

    http::EventStream& stream = *std::get<std::unique_ptr<http::EventStream>>(reply);
    while (!exchange.is_stopped()) {
      std::string events;
      const bool has_ended = stream.poll(events);
      exchange.on_events(events);
      if (has_ended) break;
      if (events.empty()) wait_for_wake();
    }
    return std::nullopt;
  }

 private:
  void wait_for_wake() {
    std::unique_lock lock(mutex_);
    woken_.wait_for(lock, std::chrono::milliseconds(50), [this] { return is_woken_; });
    is_woken_ = false;
  }

  std::mutex mutex_;
  std::condition_variable woken_;
  bool is_woken_ = false;
  const server::http::Wake wake_ = [this] {
    const std::lock_guard lock(mutex_);
    is_woken_ = true;
    woken_.notify_one();
  };
  std::unique_ptr<engine::Engine> engine_;
  server::api::Service service_;
};

}  // namespace

std::unique_ptr<ChatLink> link_to_model(const config::EngineSettings& engine, const config::ServerSettings& settings) {
  return std::make_unique<LocalLink>(engine, settings);
}

}  // namespace outrider::cli
