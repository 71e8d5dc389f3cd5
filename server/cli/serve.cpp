#include <spdlog/spdlog.h>
#include <sys/resource.h>

#include <csignal>
#include <cstdlib>

#include "config/server_flags.h"
#include "engine/loaded_model.h"
#include "server/api/service.h"
#include "server/cli/commands.h"
#include "server/cli/model_source.h"
#include "server/cli/stop_request.h"
#include "server/http/server.h"
#include "server/service/router.h"
#include "speculative/drafters.h"
#include "speculative/policy_setup.h"

namespace outrider::cli {
namespace {

// The usual soft limit of 1,024 descriptors would be the limit on clients.
void raise_descriptor_limit() {
  rlimit limit{};
  if (getrlimit(RLIMIT_NOFILE, &limit) != 0) return;
  limit.rlim_cur = limit.rlim_max;
  setrlimit(RLIMIT_NOFILE, &limit);
}

void on_device_failure(const std::string& message) {
  spdlog::critical("the device failed, so the server is stopping: {}", message);
  request_stop(EXIT_FAILURE);
}

}  // namespace

int run_serve(const std::vector<std::string>& arguments) {
  config::EngineSettings engine_settings;
  config::ServerSettings settings;
  if (const auto status = config::parse_serve_flags(arguments, engine_settings, settings)) return *status;
  check_model_source(engine_settings);
  exit_on_stop_signals();
  std::signal(SIGPIPE, SIG_IGN);  // a closed log pipe must not end the server
  raise_descriptor_limit();

  // The listener starts first, to answer 503 during loading, and ends first, since its replies use the engine.
  std::unique_ptr<engine::Engine> engine;
  std::optional<server::api::Service> service;
  server::api::Router router(settings.api_keys);
  const server::http::Server listener(settings.host, settings.port, router);
  spdlog::info("listening on {}", listener.url());

  resolve_model_path(engine_settings);
  const auto model =
      engine::load_model(engine_settings, engine::LoadOptions{.find_drafter = speculative::find_drafter});
  engine = engine::start_engine(model, on_device_failure, speculative::prepare_drafting(*model, engine_settings.draft));
  service.emplace(*engine, engine_settings, settings);
  router.start_serving(*service);
  spdlog::info("ready: {} on {} at {}", service->model_id, service->model.device, listener.url());

  const int status = wait_for_stop_request();
  spdlog::info("stopping");
  return status;
}

}  // namespace outrider::cli
