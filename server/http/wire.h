// Responses as bytes.
#pragma once

#include <string>
#include <string_view>

#include "server/http/handler.h"

namespace outrider::server::http {

// What the request settles about the form of its response.
struct Framing {
  bool keep_alive = false;
  bool chunked = true;  // HTTP/1.0 has no chunks, so a stream ends with its connection
  bool head_only = false;
};

// Defined in request_parser.cpp, since the table is Beast's.
[[nodiscard]] std::string_view reason_phrase(int status);

// All that comes before the body.
[[nodiscard]] std::string format_head(const Response& response, Framing framing);
[[nodiscard]] std::string format_stream_head(const Headers& headers, Framing framing);
[[nodiscard]] std::string format_stream_part(std::string_view events, bool is_last, Framing framing);

}  // namespace outrider::server::http
