// Prometheus metrics. They are a function of two snapshots, so a scrape changes nothing and waits for no step.
#pragma once

#include <cstdint>
#include <string>
#include <string_view>

#include "engine/engine.h"
#include "server/monitor/request_totals.h"

namespace outrider::server::monitor {

inline constexpr std::string_view kMetricsContentType = "text/plain; version=0.0.4";

struct Snapshot {
  const engine::ModelInfo& model;
  std::string model_id;
  int64_t start_unix_seconds = 0;
  engine::EngineStats stats;
  RequestTotals requests;
};

// In Prometheus's text format. docs/monitoring.md lists the names; a released one keeps its labels and its meaning.
[[nodiscard]] std::string format_metrics(const Snapshot& snapshot);

}  // namespace outrider::server::monitor
