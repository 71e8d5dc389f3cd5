// The name by which a client and the log know a request.
#pragma once

#include <string>
#include <string_view>

namespace outrider::server::http {

// The client's own, if it is 1 to 64 letters, digits, dashes, dots and underscores; otherwise a new one.
[[nodiscard]] std::string choose_request_id(std::string_view offered);

// Marks this thread as working for a request, so that whatever it logs can carry the id, which must outlive the scope.
class RequestScope {
 public:
  explicit RequestScope(std::string_view id);
  RequestScope(const RequestScope&) = delete;
  RequestScope& operator=(const RequestScope&) = delete;
  ~RequestScope();

  // Empty outside any scope.
  [[nodiscard]] static std::string_view current_id();

 private:
  std::string_view outer_id_;
};

}  // namespace outrider::server::http
