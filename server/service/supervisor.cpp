#include "server/service/supervisor.h"

#include <spdlog/spdlog.h>

#include <cstdlib>

#include "server/api/service.h"
#include "server/service/signals.h"
#include "server/service/systemd.h"

namespace outrider::server {
namespace {

using namespace std::chrono_literals;

constexpr auto kLoadingCheckTime = 100ms;
constexpr auto kDrainingCheckTime = 20ms;
// Loading that shows no progress for this long is left to systemd's time-out. A download has time-outs of its own.
constexpr auto kQuietLoadingTime = 600s;
constexpr auto kFailedDrainTime = 5s;  // open requests have their errors already, and only need them sent
constexpr auto kTeardownTime = 15s;

std::chrono::milliseconds engine_check_time() {
  const auto watchdog = std::chrono::duration_cast<std::chrono::milliseconds>(systemd::watchdog_time().value_or(1h));
  return std::clamp(watchdog / 4, 1ms, 1000ms);
}

std::string loading_status(const Health& health) {
  const Stage stage = health.stage;
  if (stage == Stage::kFetching) return "Fetching the model";
  return stage == Stage::kLoading ? fmt::format("Loading the model: {}%", health.loaded_percent.load()) : "Warming up";
}

// Returns whether it went well.
bool reload_part(const char* what, const std::function<void()>& load) {
  try {
    load();
    return true;
  } catch (const std::exception& error) {
    spdlog::error("keeping the old {}: {}", what, error.what());
    return false;
  }
}

}  // namespace

Supervisor::Supervisor(Front& front, Log& log, std::chrono::seconds drain_time)
    : front_(front), health_(front.router.health()), log_(log), drain_time_(drain_time), thread_([this] {
        follow_loading();
      }) {}

Supervisor::~Supervisor() {
  if (!thread_.joinable()) return;
  has_loading_failed_ = true;
  signals::nudge();
  thread_.join();
}

int Supervisor::wait_for_end() {
  signals::nudge();
  thread_.join();
  follow_serving();
  drain();
  return signals::exit_status();
}

void Supervisor::follow_loading() {
  auto last_report = std::chrono::steady_clock::now();
  while (health_.service == nullptr && !has_loading_failed_) {
    if (signals::num_stop_requests() > 0) {
      spdlog::info("stopping before the model is loaded");
      systemd::report_stopping("Stopping");
      front_.server->stop();
      std::_Exit(signals::exit_status());
    }
    if (signals::take_reload_request()) reload();
    const auto now = std::chrono::steady_clock::now();
    const bool is_download_long = health_.stage == Stage::kFetching && now - last_report > kQuietLoadingTime / 10;
    if (std::string status = loading_status(health_); status != status_ || is_download_long) {
      status_ = std::move(status);
      systemd::report_status(status_);
      systemd::ask_for_time(kQuietLoadingTime);
      last_report = now;
    }
    signals::sleep_for(kLoadingCheckTime);
  }
}

void Supervisor::follow_serving() {
  const api::Service& service = *health_.service;
  const std::string summary = fmt::format("{} on {} at {}", service.model_id, service.model.device, front_.url);
  status_ = "Serving " + summary;
  spdlog::info("ready: {}", summary);
  systemd::report_ready(status_);
  const auto check_time = engine_check_time();
  while (signals::num_stop_requests() == 0) {
    if (signals::take_reload_request()) {
      systemd::report_reloading();
      reload();
      systemd::report_ready(status_);
    }
    follow_engine();
    signals::sleep_for(check_time);
  }
}

void Supervisor::follow_engine() {
  const std::optional<std::string> stall = find_stall(*health_.service);
  if (!stall && systemd::watchdog_time()) systemd::feed_watchdog();
  if (std::exchange(is_stalled_, stall.has_value()) == stall.has_value()) return;
  systemd::report_status(stall.value_or(status_));
  if (stall) {
    spdlog::error("{}, so /health fails and the watchdog is not fed; --stall-timeout sets the limit", *stall);
  } else {
    spdlog::info("the engine moves again");
  }
}

void Supervisor::drain() {
  http::Server& server = *front_.server;
  health_.is_draining = true;
  server.start_draining();
  const auto time = signals::exit_status() == EXIT_SUCCESS ? drain_time_ : kFailedDrainTime;
  status_ = "Stopping";
  systemd::report_stopping(status_);
  systemd::ask_for_time(time + 2 * kTeardownTime);
  spdlog::info("stopping: {} open requests have {} s to finish", server.num_open_requests(), time.count());

  const auto start = std::chrono::steady_clock::now();
  auto next_engine_check = start;
  while (server.num_open_requests() > 0 && signals::num_stop_requests() < 2) {
    const auto now = std::chrono::steady_clock::now();
    if (now - start >= time) break;
    if (now >= next_engine_check) {
      follow_engine();
      next_engine_check = now + engine_check_time();
    }
    signals::sleep_for(kDrainingCheckTime);
  }
  if (const size_t num_left = server.num_open_requests()) spdlog::warn("cancelling {} open requests", num_left);
  signals::exit_within(kTeardownTime);
  server.stop();
}

// Each part stands alone, so that a bad certificate does not keep a leaked key in use.
void Supervisor::reload() {
  ApiKeys& keys = front_.router.keys();
  bool is_whole = reload_part("log file", [this] { log_.reopen_file(); });
  is_whole &= reload_part("keys", [&keys] { keys.reload(); });
  if (front_.tls) is_whole &= reload_part("certificate", [this] { front_.tls->reload(); });
  spdlog::info("reloaded{}: {} API keys are in use", is_whole ? "" : " in part", keys.size());
}

}  // namespace outrider::server
