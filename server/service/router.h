// From an HTTP request to its route, past the checks that all routes share.
#pragma once

#include <atomic>
#include <string>
#include <vector>

#include "server/http/handler.h"

namespace outrider::server::api {

struct Service;

class Router final : public http::Handler {
 public:
  explicit Router(std::vector<std::string> api_keys) : api_keys_(std::move(api_keys)) {}

  // Until this is called every route answers 503. The service must outlive the HTTP server.
  void start_serving(const Service& service) { service_ = &service; }

  [[nodiscard]] http::Reply handle(const http::Request& request, const http::Wake& wake) const override;
  [[nodiscard]] http::Response error(int status, const std::string& message) const override;

 private:
  std::vector<std::string> api_keys_;
  std::atomic<const Service*> service_ = nullptr;
};

}  // namespace outrider::server::api
