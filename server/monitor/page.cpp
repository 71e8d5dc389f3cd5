#include "server/monitor/page.h"

#include <algorithm>

namespace outrider::server::monitor {

std::optional<http::Response> page_response(std::string_view path) {
  const auto files = page_files();
  const auto file = std::ranges::find(files, path, &PageFile::path);
  if (file == files.end()) return std::nullopt;
  constexpr const char* kPolicy =
      "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; connect-src 'self'; base-uri 'none'; "
      "form-action 'none'; frame-ancestors 'none'; require-trusted-types-for 'script'; trusted-types 'none'";
  return http::Response{
      .body = std::string(file->text),
      .content_type = std::string(file->content_type),
      .headers = {{"Content-Security-Policy", kPolicy},
                  {"X-Content-Type-Options", "nosniff"},
                  {"Referrer-Policy", "no-referrer"},
                  {"Cache-Control", "no-cache"}}};  // an upgrade must not leave a mix of old and new files
}

}  // namespace outrider::server::monitor
