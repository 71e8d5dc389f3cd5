// The built-in page: the files of page/, embedded when the program is built.
#pragma once

#include <optional>
#include <span>
#include <string_view>

#include "server/http/handler.h"

namespace outrider::server::monitor {

struct PageFile {
  std::string_view path;  // "/" for index.html, and "/page/NAME" for the others
  std::string_view content_type;
  std::string_view text;
};

[[nodiscard]] std::span<const PageFile> page_files();

// With a policy under which the browser runs only these files, talks only to us, and makes no markup from a string.
// Empty if the path is no file's.
[[nodiscard]] std::optional<http::Response> page_response(std::string_view path);

}  // namespace outrider::server::monitor
