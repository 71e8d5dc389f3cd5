#include "server/service/health.h"

#include <algorithm>

#include "server/api/service.h"

namespace outrider::server {
namespace {

// A step takes a GPU under a second, while a large model's prompt chunk can rightly take a CPU minutes.
constexpr int kGpuStallSeconds = 60;
constexpr int kCpuStallSeconds = 600;

int allowed_step_seconds(const api::Service& service) {
  if (service.settings.stall_seconds > 0) return service.settings.stall_seconds;
  const engine::ModelInfo& model = service.model;
  const bool is_all_on_gpu = model.num_gpu_layers >= std::max(1, model.num_layers) && model.num_cpu_expert_layers == 0;
  return is_all_on_gpu ? kGpuStallSeconds : kCpuStallSeconds;
}

}  // namespace

const char* stage_name(Stage stage) {
  if (stage == Stage::kFetching) return "fetching";
  return stage == Stage::kLoading ? "loading" : "warming up";
}

void Health::note_progress(double share) {
  loaded_percent = static_cast<int>(std::clamp(share, 0.0, 1.0) * 100);
  stage = share < 1 ? Stage::kLoading : Stage::kWarmingUp;
}

std::optional<std::string> find_stall(const api::Service& service) {
  const double seconds = service.engine.stalled_seconds();
  if (seconds <= allowed_step_seconds(service)) return std::nullopt;
  return "The engine has finished no step for " + std::to_string(static_cast<int>(seconds)) + " s";
}

}  // namespace outrider::server
