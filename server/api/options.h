// The generation fields that every dialect takes under llama-server's names.
#pragma once

#include "server/api/completion.h"

namespace outrider::server::api {

// How llama-server writes the seed -1.
inline constexpr uint64_t kRandomSeed = 4294967295;

// Length, sampling, stop strings, `n` and `stream`; no prompts. Refuses fields that ask for features we lack.
[[nodiscard]] CompletionRequest read_options(const Service& service, const Field& body);

}  // namespace outrider::server::api
