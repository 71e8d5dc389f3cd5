// The generation fields that every dialect takes under llama-server's names.
#pragma once

#include "server/api/completion.h"

namespace outrider::server::api {

// How llama-server writes the seed -1.
inline constexpr uint64_t kRandomSeed = 4294967295;

enum class RouteKind : uint8_t {
  kNative,
  kText,  // OpenAI's Completions
  kChat,
  kOneChat,  // a chat dialect whose reply has no room for a second choice
};

// What a request without fields gets: the server's settings, and llama-server's defaults for the rest.
[[nodiscard]] CompletionRequest default_options(const Service& service);

// Length, sampling, stop strings, `n` and `stream`, and for a route without chat the shape of the reply; no prompts.
// Refuses fields that ask for features we lack.
[[nodiscard]] CompletionRequest read_options(const Service& service, const Field& body, RouteKind kind);

[[nodiscard]] std::vector<std::string> read_stop_strings(const Field& field);

}  // namespace outrider::server::api
