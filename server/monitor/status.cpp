// The status that the built-in page polls.
#include <nlohmann/json.hpp>

#include "server/api/json.h"
#include "server/monitor/snapshot.h"

namespace outrider::server::monitor {
namespace {

api::Json pools_json(const engine::EngineStats& stats) {
  api::Json pools = api::Json::array();
  for (const engine::PoolStats& pool : stats.pools) {
    api::Json used_bytes = api::Json::object();
    for (const engine::MemoryUse& use : stats.memory) {
      if (use.pool == pool.name) used_bytes[use.purpose] = use.num_bytes;
    }
    pools.push_back({{"name", pool.name},
                     {"budget_bytes", pool.budget_bytes},
                     {"measured_bytes", pool.measured_bytes},
                     {"used_bytes", std::move(used_bytes)}});
  }
  return pools;
}

}  // namespace

std::string format_status(const Snapshot& snapshot) {
  const engine::ModelInfo& model = snapshot.model;
  const engine::EngineStats& stats = snapshot.stats;
  return api::to_text({{"version", OUTRIDER_VERSION},
                       {"model", snapshot.model_id},
                       {"device", model.device},
                       {"cpu_fallback_cause", model.cpu_fallback_cause},
                       {"draft_type", model.draft_type},
                       {"context_tokens", model.context_tokens},
                       {"max_sequences", model.max_sequences},
                       {"start_time", snapshot.start_unix_seconds},
                       {"clock_seconds", snapshot.clock_seconds},
                       {"prompt_tokens", stats.num_prompt_tokens},
                       {"cached_prompt_tokens", stats.num_cached_prompt_tokens},
                       {"generated_tokens", stats.num_generated_tokens},
                       {"draft_tokens", stats.drafts.by_length.num_tokens()},
                       {"accepted_draft_tokens", stats.drafts.by_accepted.num_tokens()},
                       {"running", stats.num_running},
                       {"queued", stats.num_queued},
                       {"context_tokens_used", stats.num_context_tokens_used},
                       {"is_short_of_memory", stats.is_short_of_memory},
                       {"stalled_seconds", stats.stalled_seconds},
                       {"pools", pools_json(stats)}});
}

}  // namespace outrider::server::monitor
