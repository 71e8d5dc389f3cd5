#include "server/http/wire.h"

#include <algorithm>
#include <array>
#include <charconv>

namespace outrider::server::http {
namespace {

constexpr int kNoContent = 204;

void append_header(std::string& head, std::string_view name, std::string_view value) {
  if (std::ranges::any_of(value, [](unsigned char byte) { return byte < ' ' || byte == 0x7F; })) return;
  head.append(name).append(": ").append(value).append("\r\n");
}

std::string start_head(int status, const Headers& headers, Framing framing) {
  std::string head = "HTTP/1.1 ";
  head.append(std::to_string(status)).append(" ").append(reason_phrase(status)).append("\r\n");
  append_header(head, "Server", "outrider");
  append_header(head, "Connection", framing.keep_alive ? "keep-alive" : "close");
  for (const auto& [name, value] : headers) append_header(head, name, value);
  return head;
}

}  // namespace

std::string format_head(const Response& response, Framing framing) {
  std::string head = start_head(response.status, response.headers, framing);
  if (response.status != kNoContent) {
    append_header(head, "Content-Type", response.content_type);
    if (!response.is_partial) append_header(head, "Content-Length", std::to_string(response.body.size()));
  }
  if (response.is_partial && framing.chunked) append_header(head, "Transfer-Encoding", "chunked");
  return head + "\r\n";
}

std::string format_stream_head(const Headers& headers, Framing framing) {
  std::string head = start_head(200, headers, framing);
  append_header(head, "Content-Type", "text/event-stream");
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
