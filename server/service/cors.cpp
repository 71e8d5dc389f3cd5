#include "server/service/cors.h"

#include <algorithm>
#include <cctype>

namespace outrider::server {
namespace {

// As browsers write it.
std::string normal_origin(std::string origin) {
  if (origin.ends_with('/')) origin.pop_back();
  for (char& character : origin) character = static_cast<char>(std::tolower(static_cast<unsigned char>(character)));
  return origin;
}

bool is_list_of_names(std::string_view text) {
  return std::ranges::all_of(text, [](unsigned char byte) {
    return std::isalnum(byte) != 0 || std::string_view("-_., ").find(static_cast<char>(byte)) != std::string_view::npos;
  });
}

}  // namespace

Cors::Cors(std::vector<std::string> origins) : origins_(std::move(origins)) {
  for (std::string& origin : origins_) origin = normal_origin(origin);
}

bool Cors::lists(std::string_view origin) const { return std::ranges::count(origins_, origin) > 0; }

bool Cors::is_preflight(const http::Request& request) const {
  return !origins_.empty() && request.method == "OPTIONS" && !request.origin.empty();
}

bool Cors::allows(const http::Request& request) const {
  const std::string origin = normal_origin(request.origin);
  return lists("*") || (!origin.empty() && lists(origin));
}

http::Headers Cors::headers(const http::Request& request) const {
  if (origins_.empty()) return {};
  http::Headers result = {{"Vary", "Origin"}};
  if (!allows(request)) return result;
  // Cookies, as a proxy in front may want them, are only for origins that were named.
  if (!lists("*")) result.emplace_back("Access-Control-Allow-Credentials", "true");
  result.emplace_back("Access-Control-Allow-Origin", lists("*") ? "*" : request.origin);
  result.emplace_back("Access-Control-Expose-Headers", "X-Request-Id, Retry-After");
  return result;
}

// The SDKs send headers of their own, and a "*" would not cover Authorization, so what is asked for is allowed.
http::Response Cors::accept_preflight(const http::Request& request) {
  http::Response response{
      .status = 204,
      .headers = {{"Access-Control-Allow-Methods", "GET, HEAD, POST"}, {"Access-Control-Max-Age", "3600"}}};
  if (!request.preflight_headers.empty() && is_list_of_names(request.preflight_headers)) {
    response.headers.emplace_back("Access-Control-Allow-Headers", request.preflight_headers);
  }
  return response;
}

}  // namespace outrider::server
