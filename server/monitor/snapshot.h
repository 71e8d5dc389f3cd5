// The server at one moment, and the two forms that it is shown in. Taking one changes nothing and waits for no step.
#pragma once

#include <cstdint>
#include <string>

#include "engine/engine.h"
#include "server/monitor/request_totals.h"

namespace outrider::server::monitor {

struct Snapshot {
  const engine::ModelInfo& model;
  std::string model_id;
  int64_t start_unix_seconds = 0;
  double clock_seconds = 0;  // by a steady clock, to take rates between snapshots
  engine::EngineStats stats;
  RequestTotals requests;
};

// Prometheus's text format. docs/monitoring.md lists the names; a released one keeps its labels and its meaning.
[[nodiscard]] std::string format_metrics(const Snapshot& snapshot);

// The JSON that the built-in page shows.
[[nodiscard]] std::string format_status(const Snapshot& snapshot);

}  // namespace outrider::server::monitor
