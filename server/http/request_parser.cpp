// The only file that includes Beast, which is slow to compile.
#include "server/http/request_parser.h"

#include <array>
#include <boost/beast/http/basic_parser.hpp>
#include <boost/beast/http/status.hpp>

namespace outrider::server::http {
namespace {

namespace beast = boost::beast;
using beast::error_code;
using Text = beast::string_view;

constexpr auto kKeptHeaders = std::to_array<std::pair<const char*, std::string Request::*>>({
    {"Authorization", &Request::authorization},
    {"X-Api-Key", &Request::x_api_key},
    {"X-Request-Id", &Request::id},
    {"Origin", &Request::origin},
    {"Access-Control-Request-Method", &Request::preflight_method},
    {"Access-Control-Request-Headers", &Request::preflight_headers},
});

// A client that takes us for a proxy sends the whole URL.
std::string_view without_authority(std::string_view target) {
  if (!target.starts_with("http://") && !target.starts_with("https://")) return target;
  const size_t slash = target.find('/', target.find("//") + 2);
  return slash == std::string_view::npos ? "/" : target.substr(slash);
}

}  // namespace

class RequestParser::Impl final : public beast::http::basic_parser</*isRequest=*/true> {
 public:
  Impl(const Limits& limits, Request& request) : limits_(limits), request_(request) {
    header_limit(static_cast<uint32_t>(limits.header_bytes));
    body_limit(limits.body_bytes);
  }

  size_t feed(std::string_view bytes) {
    const bool had_header = is_header_done();
    // Old clients send an empty line after a body.
    const size_t num_blank = got_some() ? 0 : std::min(bytes.find_first_not_of("\r\n"), bytes.size());
    error_code error;
    const size_t num_used = num_blank + put({bytes.data() + num_blank, bytes.size() - num_blank}, error);
    eager(is_header_done());
    // Beast limits what it sees at once: neither a header that comes in pieces, nor a chunk's line or trailer.
    if (!had_header) num_header_bytes_ += num_used;
    const size_t num_pending = error == beast::http::error::need_more ? bytes.size() - num_used : 0;
    if ((had_header ? 0 : num_header_bytes_) + num_pending > limits_.header_bytes) {
      error = beast::http::error::header_limit;
    }
    if (error && error != beast::http::error::need_more) throw refusal(error);
    return num_used;
  }

  Framing framing;
  bool expects_continue = false;

 private:
  [[nodiscard]] BadRequest refusal(error_code error) const {
    if (error == beast::http::error::body_limit) {
      return {413, "The request body is over the limit of " + std::to_string(limits_.body_bytes) + " bytes"};
    }
    if (error == beast::http::error::header_limit) {
      return {431, "The headers are over the limit of " + std::to_string(limits_.header_bytes) + " bytes"};
    }
    return {400, "Malformed HTTP request: " + error.message()};
  }

  void on_request_impl(beast::http::verb verb, Text method, Text whole_target, int version, error_code&) override {
    framing.head_only = verb == beast::http::verb::head;
    framing.chunked = version >= 11;
    request_.method = framing.head_only ? "GET" : std::string(method);
    const std::string_view target = without_authority({whole_target.data(), whole_target.size()});
    const size_t mark = target.find('?');
    request_.path = target.substr(0, mark);
    if (mark != std::string_view::npos) request_.query = target.substr(mark + 1);
  }

  void on_field_impl(beast::http::field field, Text name, Text value, error_code&) override {
    if (is_header_done()) return;  // a trailer must not change what was screened
    if (field == beast::http::field::expect) expects_continue = beast::iequals(value, "100-continue");
    has_encoding_ = has_encoding_ || field == beast::http::field::transfer_encoding;
    for (const auto& [kept_name, member] : kKeptHeaders) {
      std::string& kept = request_.*member;
      if (kept.empty() && beast::iequals(name, kept_name)) kept = std::string(value);
    }
  }

  void on_header_impl(error_code& error) override {
    framing.keep_alive = keep_alive();
    // We and a proxy might disagree about where such a body ends.
    if (has_encoding_ && !chunked()) error = beast::http::error::bad_transfer_encoding;
  }

  size_t on_body_impl(Text bytes, error_code&) override {
    request_.body.append(bytes.data(), bytes.size());
    return bytes.size();
  }

  size_t on_chunk_body_impl(uint64_t, Text bytes, error_code& error) override { return on_body_impl(bytes, error); }
  void on_response_impl(int, Text, int, error_code&) override {}
  void on_body_init_impl(const boost::optional<uint64_t>&, error_code&) override {}
  void on_chunk_header_impl(uint64_t, Text, error_code&) override {}
  void on_finish_impl(error_code&) override {}

  const Limits& limits_;
  Request& request_;
  size_t num_header_bytes_ = 0;
  bool has_encoding_ = false;
};

RequestParser::RequestParser(const Limits& limits, Request& request) : impl_(std::make_unique<Impl>(limits, request)) {}
RequestParser::~RequestParser() = default;

size_t RequestParser::put(std::string_view bytes) { return impl_->feed(bytes); }
bool RequestParser::has_header() const { return impl_->is_header_done(); }
bool RequestParser::is_done() const { return impl_->is_done(); }
bool RequestParser::expects_continue() const { return impl_->expects_continue && impl_->framing.chunked; }
Framing RequestParser::framing() const { return impl_->framing; }

std::string_view reason_phrase(int status) {
  const Text reason = beast::http::obsolete_reason(beast::http::int_to_status(status));
  return {reason.data(), reason.size()};
}

}  // namespace outrider::server::http
