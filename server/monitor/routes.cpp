#include "server/monitor/routes.h"

#include <array>

#include "server/api/error.h"
#include "server/monitor/metrics.h"

namespace outrider::server::monitor {
namespace {

Snapshot take_snapshot(const api::Service& service) {
  return {service.model, service.model_id, service.start_unix_seconds, service.engine.stats(),
          service.recorder.totals()};
}

http::Reply get_metrics(const api::Call& call) {
  if (!call.service.settings.metrics) throw api::ApiError(501, "Metrics are off; start the server with --metrics");
  return http::Response{.body = format_metrics(take_snapshot(call.service)),
                        .content_type = std::string(kMetricsContentType),
                        .headers = {{"Process-Start-Time-Unix", std::to_string(call.service.start_unix_seconds)}}};
}

constexpr auto kMonitorRoutes = std::to_array<api::Route>({
    {"GET", "/metrics", get_metrics},
});

}  // namespace

std::span<const api::Route> monitor_routes() { return kMonitorRoutes; }

}  // namespace outrider::server::monitor
