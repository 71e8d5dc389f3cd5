#include <spdlog/spdlog.h>

#include <cstdlib>

#include "config/server_flags.h"
#include "engine/loaded_model.h"
#include "engine/slots.h"
#include "engine/slots/storage.h"
#include "server/api/service.h"
#include "server/chat/chat_template.h"
#include "server/cli/commands.h"
#include "server/cli/failure.h"
#include "server/cli/model_source.h"
#include "server/service/signals.h"
#include "server/service/supervisor.h"
#include "server/service/systemd.h"
#include "speculative/drafters.h"
#include "speculative/policy_setup.h"

namespace outrider::cli {
namespace {

void on_device_failure(const std::string& message) {
  spdlog::critical("the device failed, so the server is stopping: {}", message);
  server::signals::request_stop(EXIT_FAILURE);
}

void fetch_if_named(config::EngineSettings& settings, server::Health& health, const server::Log& log) {
  if (!settings.hub_model.empty() || !settings.draft.hub_model.empty()) health.stage = server::Stage::kFetching;
  std::optional<server::CerrToLog> progress_lines;
  if (!log.is_plain()) progress_lines.emplace();
  resolve_model_path(settings);
  health.stage = server::Stage::kLoading;
}

// The operator can mend this template, unlike the model's own, so its fault stops start-up, and before the long load.
void check_chosen_template(const std::string& source) {
  try {
    const server::ChatTemplate parsed(source, "", "");
  } catch (const server::TemplateError& error) {
    throw std::runtime_error(std::string("the template from --chat-template or --chat-template-file cannot be read: ") +
                             error.what());
  }
}

int serve(config::EngineSettings engine_settings, const config::ServerSettings& settings, server::Log& log) {
  for (const std::string& note : settings.notes) spdlog::info("{}", note);
  check_model_source(engine_settings);
  check_chosen_template(settings.chat.template_source);

  // The front starts first, to answer 503 during loading, and ends first, since its replies use the engine.
  std::unique_ptr<engine::Engine> engine;
  std::optional<server::api::Service> service;
  server::Front front(settings);
  server::Health& health = front.router.health();
  server::Supervisor supervisor(front, log, std::chrono::seconds(settings.drain_seconds));

  fetch_if_named(engine_settings, health, log);
  drop_unused_pooling(engine_settings, settings.embeddings);
  const auto slot_storage =
      settings.slot_folder.empty() ? nullptr : engine::open_slot_storage(settings.slot_folder, engine_settings);
  const auto model = engine::load_model(
      engine_settings, engine::LoadOptions{.find_drafter = speculative::find_drafter,
                                           .on_progress = [&health](double share) { health.note_progress(share); }});
  health.note_progress(1);
  engine = engine::start_engine(model, on_device_failure, speculative::prepare_drafting(*model, engine_settings.draft));
  if (slot_storage && engine->slots() != nullptr) engine->slots()->use_storage(slot_storage);
  service.emplace(*engine, engine_settings, settings);
  front.router.start_serving(*service);
  return supervisor.wait_for_end();
}

}  // namespace

int run_serve(const std::vector<std::string>& arguments) {
  config::EngineSettings engine_settings;
  config::ServerSettings settings;
  if (const auto status = config::parse_serve_flags(arguments, engine_settings, settings)) return *status;
  server::signals::install_handlers();
  server::Log log(settings.log);
  try {
    return serve(std::move(engine_settings), settings, log);
  } catch (const std::exception& error) {
    server::systemd::report_status("Failed: " + describe_failure(error));
    if (log.is_plain()) throw;
    spdlog::error("{}", describe_failure(error));
    return EXIT_FAILURE;
  }
}

}  // namespace outrider::cli
