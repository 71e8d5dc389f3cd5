// What the parts of `outrider inspect` share.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "config/server_flags.h"
#include "engine/forecast.h"
#include "kernels/cuda_loader/probe.h"

namespace outrider::cli {

// Each part takes all of serve's flags, so that a unit's command line and environment can be tried as they are.
struct InspectSettings {
  config::EngineSettings engine;
  config::ServerSettings server;
  bool json = false;
};

// Adds --json and serve's flags to `flags`, and returns what config::parse_flags does.
[[nodiscard]] std::optional<int> parse_inspect_flags(config::FlagSet& flags, const std::vector<std::string>& arguments,
                                                     InspectSettings& settings);

int run_inspect_gpu(const std::vector<std::string>& arguments);
int run_inspect_plan(const std::vector<std::string>& arguments);
int run_inspect_measure(const std::vector<std::string>& arguments);

std::string mebibyte_text(size_t num_bytes);

struct GpuInspection {
  std::vector<kernels::GpuProbe> probes;  // one for each GPU, or else one that says why none was found
  std::vector<engine::Pool> pools;
};

std::string to_json(const GpuInspection& inspection);
std::string to_json(const engine::Forecast& forecast, const engine::Machine& machine);

}  // namespace outrider::cli
