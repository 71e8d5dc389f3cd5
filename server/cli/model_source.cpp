#include "server/cli/model_source.h"

#include <stdexcept>

#include "server/hub/fetch_model.h"

namespace outrider::cli {

void check_model_source(const config::EngineSettings& settings) {
  if (settings.model_path.empty() == settings.hub_model.empty()) {
    throw std::invalid_argument("name one model, with either -m PATH or -hf OWNER/REPO[:QUANT]");
  }
}

void resolve_model_path(config::EngineSettings& settings) {
  check_model_source(settings);
  if (!settings.hub_model.empty()) settings.model_path = hub::fetch_model(settings.hub_model);
}

}  // namespace outrider::cli
