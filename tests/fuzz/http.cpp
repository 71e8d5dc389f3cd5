// Input: a byte that says how the rest is cut into reads, and an HTTP request.
#include "server/http/request_parser.h"
#include "tests/fuzz/fuzz.h"

void outrider::fuzz::try_input(std::string_view input) {
  namespace http = server::http;
  if (input.empty()) return;
  const size_t read_bytes = 1 + static_cast<unsigned char>(input.front());
  const http::Limits limits{.header_bytes = 1024, .body_bytes = 256};
  http::Request request;
  http::RequestParser parser(limits, request);
  std::string pending;
  try {
    for (size_t start = 1; start < input.size() && !parser.is_done(); start += read_bytes) {
      pending += input.substr(start, read_bytes);
      const bool had_header = parser.has_header();
      pending.erase(0, parser.put(pending));
      if (!had_header && parser.has_header() && !parser.is_done() && !pending.empty()) {
        pending.erase(0, parser.put(pending));
      }
      require(request.body.size() <= limits.body_bytes, "a body stays within its limit");
      require(pending.size() <= limits.header_bytes + read_bytes, "unparsed input stays within its limit");
    }
  } catch (const http::BadRequest&) {
  }
}
