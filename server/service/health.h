// Where the server is in its life, and whether its engine moves.
#pragma once

#include <atomic>
#include <cstdint>
#include <optional>
#include <string>

namespace outrider::server {

namespace api {
struct Service;
}

enum class Stage : uint8_t { kFetching, kLoading, kWarmingUp };

[[nodiscard]] const char* stage_name(Stage stage);

// Written by the loading thread and the supervisor, and read by all.
struct Health {
  std::atomic<Stage> stage = Stage::kLoading;  // these two only matter until there is a service
  std::atomic<int> loaded_percent = 0;
  std::atomic<const api::Service*> service = nullptr;  // must outlive the HTTP server
  std::atomic<bool> is_draining = false;

  // With the share of the weights that is loaded.
  void note_progress(double share);
};

// Says so, if the engine has had work and finished no step for longer than any step should take.
[[nodiscard]] std::optional<std::string> find_stall(const api::Service& service);

}  // namespace outrider::server
