#include "server/service/front.h"

#include <spdlog/spdlog.h>
#include <sys/resource.h>

#include <algorithm>

#include "server/service/systemd.h"

namespace outrider::server {
namespace {

constexpr rlim_t kOwnDescriptors = 128;  // for model files, the GPU's driver, event loops, and reloading
constexpr size_t kLargestBodiesAtOnce = 4;

// The usual soft limit of 1,024 descriptors would be the limit on clients. Returns the limit in effect.
rlim_t raise_descriptor_limit() {
  rlimit limit{};
  if (getrlimit(RLIMIT_NOFILE, &limit) != 0) return RLIM_INFINITY;
  const rlimit raised{.rlim_cur = limit.rlim_max, .rlim_max = limit.rlim_max};
  return setrlimit(RLIMIT_NOFILE, &raised) == 0 ? raised.rlim_cur : limit.rlim_cur;
}

int fit_connections(int wanted) {
  const rlim_t num_descriptors = raise_descriptor_limit();
  const rlim_t num_free = num_descriptors - std::min(kOwnDescriptors, num_descriptors / 2);
  const rlim_t num_fitting = num_free - num_free / 16;  // the rest is for spare connections
  if (num_fitting >= static_cast<rlim_t>(wanted)) return wanted;
  spdlog::warn(
      "--max-connections is lowered to {}, since the process may open only {} files; raise LimitNOFILE= or "
      "ulimit -n",
      num_fitting, num_descriptors);
  return static_cast<int>(num_fitting);
}

http::Limits limits_for(const config::ServerSettings& settings) {
  http::Limits limits{.body_bytes = settings.max_body_bytes,
                      .num_connections = fit_connections(settings.max_connections),
                      .idle_time = std::chrono::seconds(settings.idle_seconds),
                      .transfer_time = std::chrono::seconds(settings.transfer_seconds)};
  const size_t largest_bytes = std::min(limits.body_bytes, SIZE_MAX / kLargestBodiesAtOnce);
  limits.all_bodies_bytes = std::max(limits.all_bodies_bytes, kLargestBodiesAtOnce * largest_bytes);
  return limits;
}

}  // namespace

Front::Front(const config::ServerSettings& settings) : router(settings) {
  if (settings.tls_certificate_file.empty() != settings.tls_key_file.empty()) {
    throw std::runtime_error("TLS needs both --ssl-cert-file and --ssl-key-file");
  }
  if (!settings.tls_key_file.empty()) tls.emplace(settings.tls_certificate_file, settings.tls_key_file);
  const http::Limits limits = limits_for(settings);
  std::vector<http::Listener> listeners = systemd::take_listeners();
  if (listeners.empty()) listeners.emplace_back(settings.host, settings.port);
  url = listeners.front().url(tls.has_value());
  for (const http::Listener& listener : listeners) {
    const std::string address = listener.url(tls.has_value());
    spdlog::info("listening on {}{}", address, listener.is_inherited() ? " (from systemd)" : "");
    if (!listener.is_local() && router.keys().size() == 0) {
      spdlog::warn("there is no API key, so anyone who can reach {} may use the server; set --api-key-file", address);
    }
  }
  server.emplace(std::move(listeners), router,
                 http::ServerOptions{.limits = limits,
                                     .num_workers = static_cast<unsigned>(std::max(0, settings.num_http_threads)),
                                     .tls = tls ? &*tls : nullptr,
                                     .on_warning = [](const std::string& message) { spdlog::warn("{}", message); }});
}

}  // namespace outrider::server
