// The metrics, by subject.
#include <numeric>

#include "server/monitor/exposition.h"
#include "server/monitor/snapshot.h"

namespace outrider::server::monitor {
namespace {

double quotient(double part, double whole) { return whole > 0 ? part / whole : 0; }

const char* outcome_name(engine::FinishReason reason) {
  switch (reason) {
    case engine::FinishReason::kEndToken:
      return "end_token";
    case engine::FinishReason::kStopString:
      return "stop_string";
    case engine::FinishReason::kLength:
      return "length";
    case engine::FinishReason::kContextFull:
      return "context_full";
    case engine::FinishReason::kCancelled:
      return "cancelled";
    case engine::FinishReason::kError:
      return "error";
  }
  return "unknown";
}

void add_identity(Exposition& out, const Snapshot& snapshot) {
  const engine::ModelInfo& model = snapshot.model;
  out.gauge("outrider_info", "Always 1; the labels say what is running.", 1,
            {{"version", OUTRIDER_VERSION}, {"model", snapshot.model_id}, {"device", model.device}});
  out.gauge("outrider_build_info", "Always 1; the labels say how the program was built.", 1,
            {{"version", OUTRIDER_VERSION}, {"compiler", OUTRIDER_COMPILER}, {"processor", OUTRIDER_PROCESSOR}});
  out.gauge("outrider_model_info", "Always 1; the labels describe the model and its drafter.", 1,
            {{"architecture", model.architecture}, {"file_type", model.file_type}, {"draft_type", model.draft_type}});
  out.gauge("outrider_start_time_seconds", "When serving began, in Unix time.", snapshot.start_unix_seconds);
  out.gauge("outrider_context_tokens", "Size of the context pool.", model.context_tokens);
  out.gauge("outrider_max_sequences", "Sequences that may run at once.", model.max_sequences);
  out.gauge("outrider_model_layers", "Layers of the model.", model.num_layers);
  out.gauge("outrider_gpu_layers", "Layers on the GPU.", model.num_gpu_layers);
  out.gauge("outrider_cpu_expert_layers", "Layers on the GPU whose experts are on the CPU.",
            model.num_cpu_expert_layers);
  out.gauge("outrider_cpu_fallback", "1 if the CPU serves because no GPU was usable and -ngl left the choice open.",
            model.cpu_fallback_cause.empty() ? 0 : 1);
}

void add_throughput(Exposition& out, const engine::EngineStats& stats) {
  out.counter("llamacpp:prompt_tokens_total", "Prompt tokens computed.", stats.num_prompt_tokens);
  out.counter("llamacpp:prompt_seconds_total", "Time spent on prompts.", stats.prompt_seconds);
  out.counter("llamacpp:tokens_predicted_total", "Tokens generated.", stats.num_generated_tokens);
  out.counter("llamacpp:tokens_predicted_seconds_total", "Time spent generating.", stats.generation_seconds);
  out.counter("llamacpp:n_decode_total", "Steps of the engine.", stats.num_steps);
  // A counter, as llama-server has it.
  out.counter("llamacpp:n_tokens_max", "The longest sequence so far, prompt and reply.", stats.longest_sequence_tokens);
  out.gauge("llamacpp:prompt_tokens_seconds", "Prompt tokens a second of prompt time, since start-up.",
            quotient(stats.num_prompt_tokens, stats.prompt_seconds));
  out.gauge("llamacpp:predicted_tokens_seconds", "Generated tokens a second of generating time, since start-up.",
            quotient(stats.num_generated_tokens, stats.generation_seconds));
  out.gauge("llamacpp:n_busy_slots_per_decode", "Sequences in a step, on average since start-up.",
            quotient(stats.num_step_runs, stats.num_steps));
  out.counter("outrider_step_sequences_total", "Sequences, summed over the steps that they were in.",
              stats.num_step_runs);
}

void add_load(Exposition& out, const engine::EngineStats& stats, const engine::ModelInfo& model) {
  out.gauge("llamacpp:requests_processing", "Sequences running.", stats.num_running);
  out.gauge("llamacpp:requests_deferred", "Sequences queued.", stats.num_queued);
  out.gauge("outrider_load_ratio", "Sequences running and queued, over those that may run at once.",
            quotient(stats.num_running + stats.num_queued, model.max_sequences));
  out.gauge("llamacpp:kv_cache_tokens", "Tokens of the context pool in use.", stats.num_context_tokens_used);
  out.gauge("llamacpp:kv_cache_usage_ratio", "Share of the context pool in use.",
            quotient(stats.num_context_tokens_used, model.context_tokens));
  out.counter("outrider_pauses_total", "Times that a sequence gave up its state, to resume later.", stats.num_pauses);
  out.counter("outrider_refusals_total", "Requests refused because the queue was full.", stats.num_refusals);
  out.gauge("outrider_stalled_seconds", "How long the engine has had work and finished no step.",
            stats.stalled_seconds);
}

void add_prefix_cache(Exposition& out, const engine::EngineStats& stats) {
  out.counter("llamacpp:prompt_tokens_cached_total", "Prompt tokens reused from the cache.",
              stats.num_cached_prompt_tokens);
  out.counter("outrider_cache_lookups_total", "Prompts that were allowed to reuse a prefix.", stats.num_cache_lookups);
  out.counter("outrider_cache_hits_total", "Prompts that reused a prefix.", stats.num_cache_hits);
  out.counter("outrider_cache_evictions_total", "Cached pages and snapshots given up.", stats.num_evictions);
  out.gauge("outrider_cache_idle_tokens", "Tokens that only the prefix cache holds.", stats.num_idle_cached_tokens);
}

void add_drafts(Exposition& out, const engine::DraftStats& drafts, int max_drafts) {
  out.counter("llamacpp:spec_decode_num_draft_tokens_total", "Draft tokens verified.", drafts.by_length.num_tokens());
  out.counter("llamacpp:spec_decode_num_accepted_tokens_total", "Draft tokens accepted.",
              drafts.by_accepted.num_tokens());
  out.counter("llamacpp:spec_decode_num_drafts_total", "Drafts verified.", drafts.by_length.num_reaching(1));
  out.open_counter("llamacpp:spec_decode_num_accepted_tokens_per_pos_total",
                   "Draft tokens accepted, by their position in the draft, from 0.");
  for (int position = 0; position < max_drafts; ++position) {
    out.add(drafts.by_accepted.num_reaching(position + 1), {{"position", std::to_string(position)}});
  }
  std::vector<double> lengths(max_drafts + 1);
  std::iota(lengths.begin(), lengths.end(), 0.0);
  out.histogram("outrider_draft_length", "Draft tokens verified for a sequence in a step, with drafting on.", lengths,
                std::span(drafts.by_length.counts).first(lengths.size()), drafts.by_length.num_tokens());
}

void add_memory(Exposition& out, const engine::EngineStats& stats) {
  const auto add_uses = [&](const std::vector<engine::MemoryUse>& uses) {
    for (const engine::MemoryUse& use : uses) out.add(use.num_bytes, {{"pool", use.pool}, {"purpose", use.purpose}});
  };
  out.open_gauge("outrider_memory_used_bytes", "Memory held, by pool and purpose.");
  add_uses(stats.memory);
  out.open_gauge("outrider_memory_reserved_bytes", "The most that the plan allows, by pool and purpose.");
  add_uses(stats.reserved_memory);
  out.open_gauge("outrider_memory_budget_bytes", "What the process may take of each pool.");
  for (const engine::PoolStats& pool : stats.pools) out.add(pool.budget_bytes, {{"pool", pool.name}});
  out.open_gauge("outrider_memory_measured_bytes", "Memory in use, as the system or the GPU's driver reports it.");
  for (const engine::PoolStats& pool : stats.pools) out.add(pool.measured_bytes, {{"pool", pool.name}});
  out.gauge("outrider_memory_short", "1 while other processes have taken the memory, and nothing is admitted.",
            stats.is_short_of_memory ? 1 : 0);
}

void add_requests(Exposition& out, const RequestTotals& requests) {
  const auto add_histogram = [&]<const auto & kBounds>(const char* name, const char* help,
                                                       const Histogram<kBounds>& histogram) {
    out.histogram(name, help, kBounds, histogram.counts, histogram.sum);
  };
  add_histogram("outrider_time_to_first_token_seconds", "From a request's arrival to its first token.",
                requests.first_token_seconds);
  add_histogram("outrider_inter_token_seconds", "The wait for each later token; tokens that come together share it.",
                requests.inter_token_seconds);
  add_histogram("outrider_queue_seconds", "A request's wait for admission.", requests.queue_seconds);
  add_histogram("outrider_request_seconds", "From a request's arrival to its last token.", requests.request_seconds);
  add_histogram("outrider_request_prompt_tokens", "Tokens in a request's prompt.", requests.prompt_tokens);
  add_histogram("outrider_request_generated_tokens", "Tokens generated for a request.", requests.generated_tokens);

  out.open_counter("outrider_requests_total", "Requests that have ended, by outcome. Each choice counts.");
  for (size_t reason = 0; reason < kNumFinishReasons; ++reason) {
    out.add(requests.num_finished[reason], {{"outcome", outcome_name(static_cast<engine::FinishReason>(reason))}});
  }
  out.add(requests.num_abandoned, {{"outcome", "abandoned"}});

  out.open_counter("outrider_http_responses_total", "HTTP responses, by route and status code.");
  for (const auto& [route, by_status] : requests.num_responses) {
    for (const auto& [status, count] : by_status) {
      const bool is_scrape = route == "/metrics" && status == 200;  // which must change nothing
      if (!is_scrape) out.add(count, {{"route", route}, {"code", std::to_string(status)}});
    }
  }
}

}  // namespace

std::string format_metrics(const Snapshot& snapshot) {
  Exposition out;
  add_identity(out, snapshot);
  add_throughput(out, snapshot.stats);
  add_load(out, snapshot.stats, snapshot.model);
  add_prefix_cache(out, snapshot.stats);
  add_drafts(out, snapshot.stats.drafts, snapshot.model.max_drafts);
  add_memory(out, snapshot.stats);
  add_requests(out, snapshot.requests);
  return out.text();
}

}  // namespace outrider::server::monitor
