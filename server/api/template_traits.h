// What a chat template does with the things that a client may send, for /props.
#pragma once

namespace outrider::server {
class Chat;
}

namespace outrider::server::api {

// Each says whether the thing reaches the prompt.
struct TemplateTraits {
  bool shows_tools = false;
  bool shows_calls = false;
  bool shows_parallel_calls = false;
  bool shows_system_message = false;
  bool shows_earlier_reasoning = false;
  bool shows_reasoning_effort = false;
};

// By rendering a few conversations.
[[nodiscard]] TemplateTraits probe_template(const Chat& chat);

}  // namespace outrider::server::api
