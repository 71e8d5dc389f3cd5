// JSON bodies, in and out.
#pragma once

#include <cstddef>
#include <nlohmann/json_fwd.hpp>
#include <string>
#include <string_view>

#include "server/http/handler.h"

namespace outrider::server::api {

// Ordered, since a chat template prints a tool's keys as the client wrote them.
using Json = nlohmann::ordered_json;

inline constexpr size_t kMaxJsonDepth = 128;
inline constexpr size_t kMaxJsonValues = 4'000'000;

// Takes time linear in the text. Throws ApiError for bad JSON, bad UTF-8, or a document past the limits above.
[[nodiscard]] Json parse_json(std::string_view text);
// An empty object for any text that is not a whole one.
[[nodiscard]] Json object_or_empty(std::string_view text);
// One line. Invalid UTF-8 becomes U+FFFD.
[[nodiscard]] std::string to_text(const Json& value);
[[nodiscard]] http::Response json_response(const Json& value);
void append_json_event(std::string& events, const Json& value);
// The event is named by the value's "type".
void append_named_event(std::string& events, const Json& value);

}  // namespace outrider::server::api
