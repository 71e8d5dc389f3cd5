#include "server/monitor/routes.h"

#include <chrono>
#include <vector>

#include "server/api/error.h"
#include "server/monitor/page.h"
#include "server/monitor/snapshot.h"

namespace outrider::server::monitor {
namespace {

Snapshot take_snapshot(const api::Service& service) {
  const std::chrono::duration<double> now = std::chrono::steady_clock::now().time_since_epoch();
  return {service.model, service.model_id,       service.start_unix_seconds,
          now.count(),   service.engine.stats(), service.recorder.totals()};
}

http::Reply get_metrics(const api::Call& call) {
  if (!call.service.settings.metrics) throw api::ApiError(501, "Metrics are off; start the server with --metrics");
  return http::Response{.body = format_metrics(take_snapshot(call.service)),
                        .content_type = "text/plain; version=0.0.4",
                        .headers = {{"Process-Start-Time-Unix", std::to_string(call.service.start_unix_seconds)}}};
}

void check_page_is_on(const api::Call& call) {
  if (!call.service.settings.web_page) throw api::ApiError(404, "The page is off, by --no-webui");
}

http::Reply get_status(const api::Call& call) {
  check_page_is_on(call);
  return http::Response{.body = format_status(take_snapshot(call.service))};
}

http::Reply get_page_file(const api::Call& call) {
  check_page_is_on(call);
  return page_response(call.request.path.substr(call.service.settings.api_prefix.size())).value();
}

std::vector<api::Route> list_routes() {
  std::vector<api::Route> routes{{"GET", "/metrics", get_metrics}, {"GET", "/status", get_status}};
  for (const PageFile& file : page_files()) {
    routes.push_back({.method = "GET", .path = file.path, .serve = get_page_file, .needs_key = false});
  }
  return routes;
}

}  // namespace

std::span<const api::Route> monitor_routes() {
  static const std::vector<api::Route> routes = list_routes();
  return routes;
}

}  // namespace outrider::server::monitor
