#include "server/http/wire.h"

#include <array>
#include <charconv>

namespace outrider::server::http {
namespace {

void append_header(std::string& head, std::string_view name, std::string_view value) {
  head.append(name).append(": ").append(value).append("\r\n");
}

std::string start_head(int status, std::string_view reason, std::string_view content_type, Framing framing) {
  std::string head = "HTTP/1.1 ";
  head.append(std::to_string(status)).append(" ").append(reason).append("\r\n");
  append_header(head, "Server", "outrider");
  append_header(head, "Content-Type", content_type);
  append_header(head, "Connection", framing.keep_alive ? "keep-alive" : "close");
  return head;
}

}  // namespace

std::string format_response(const Response& response, std::string_view reason, Framing framing) {
  std::string bytes = start_head(response.status, reason, response.content_type, framing);
  for (const auto& [name, value] : response.headers) append_header(bytes, name, value);
  append_header(bytes, "Content-Length", std::to_string(response.body.size()));
  bytes += "\r\n";
  if (!framing.head_only) bytes += response.body;
  return bytes;
}

std::string format_stream_head(Framing framing) {
  std::string head = start_head(200, "OK", "text/event-stream", framing);
  append_header(head, "Cache-Control", "no-cache");
  append_header(head, "X-Accel-Buffering", "no");
  if (framing.chunked) append_header(head, "Transfer-Encoding", "chunked");
  return head + "\r\n";
}

std::string format_stream_part(std::string_view events, bool is_last, Framing framing) {
  if (!framing.chunked) return std::string(events);
  std::string bytes;
  if (!events.empty()) {
    std::array<char, 16> digits{};
    bytes.assign(digits.data(), std::to_chars(digits.data(), digits.data() + digits.size(), events.size(), 16).ptr);
    bytes.append("\r\n").append(events).append("\r\n");
  }
  if (is_last) bytes += "0\r\n\r\n";
  return bytes;
}

}  // namespace outrider::server::http
