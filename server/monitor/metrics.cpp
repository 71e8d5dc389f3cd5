// Prometheus metrics, made from a snapshot of the engine's totals, so that a scrape changes nothing.
#include <prometheus/metric_family.h>
#include <prometheus/text_serializer.h>

#include "engine/text/utf8.h"
#include "server/api/error.h"
#include "server/monitor/recorder.h"
#include "server/monitor/routes.h"

namespace outrider::server::api {
namespace {

using prometheus::MetricFamily;
using prometheus::MetricType;
using Labels = std::vector<prometheus::ClientMetric::Label>;

prometheus::ClientMetric sample(double value, Labels labels = {}) {
  return {.label = std::move(labels), .counter = {value}, .gauge = {value}};
}

MetricFamily counter(const char* name, const char* help, double value) {
  return {name, help, MetricType::Counter, {sample(value)}};
}

MetricFamily gauge(const char* name, const char* help, double value, Labels labels = {}) {
  return {name, help, MetricType::Gauge, {sample(value, std::move(labels))}};
}

double ratio(double part, double whole) { return whole > 0 ? part / whole : 0; }

MetricFamily memory_family(const std::vector<engine::MemoryUse>& uses) {
  MetricFamily family{"outrider_memory_used_bytes", "Memory held, by pool and purpose.", MetricType::Gauge, {}};
  for (const engine::MemoryUse& use : uses) {
    family.metric.push_back(sample(static_cast<double>(use.num_bytes), {{"pool", use.pool}, {"purpose", use.purpose}}));
  }
  return family;
}

MetricFamily accepted_by_position(const engine::LengthCounts& by_accepted, int max_drafts) {
  MetricFamily family{"llamacpp:spec_decode_num_accepted_tokens_per_pos_total",
                      "Draft tokens accepted, by their position in the draft, from 0.",
                      MetricType::Counter,
                      {}};
  for (int position = 0; position < max_drafts; ++position) {
    family.metric.push_back(
        sample(static_cast<double>(by_accepted.num_reaching(position + 1)), {{"position", std::to_string(position)}}));
  }
  return family;
}

MetricFamily length_histogram(const engine::LengthCounts& by_length, int max_drafts) {
  prometheus::ClientMetric metric;
  auto& histogram = metric.histogram;
  histogram.sample_sum = static_cast<double>(by_length.num_tokens());
  for (int length = 0; length <= max_drafts; ++length) {
    histogram.sample_count += by_length.counts[length];
    histogram.bucket.push_back({histogram.sample_count, static_cast<double>(length)});
  }
  return {"outrider_draft_length",
          "Draft tokens verified for a sequence in a step, with drafting on.",
          MetricType::Histogram,
          {metric}};
}

std::vector<MetricFamily> collect(const Service& service) {
  const engine::EngineStats stats = service.engine.stats();
  const engine::ModelInfo& model = service.model;
  const auto num_prompt_tokens = static_cast<double>(stats.num_prompt_tokens);
  const auto num_generated_tokens = static_cast<double>(stats.num_generated_tokens);
  return {
      counter("llamacpp:prompt_tokens_total", "Prompt tokens computed.", num_prompt_tokens),
      counter("llamacpp:prompt_seconds_total", "Time spent on prompts.", stats.prompt_seconds),
      counter("llamacpp:tokens_predicted_total", "Tokens generated.", num_generated_tokens),
      counter("llamacpp:tokens_predicted_seconds_total", "Time spent generating.", stats.generation_seconds),
      counter("llamacpp:n_decode_total", "Steps of the engine.", static_cast<double>(stats.num_steps)),
      gauge("llamacpp:prompt_tokens_seconds", "Prompt tokens a second of prompt time, since start-up.",
            ratio(num_prompt_tokens, stats.prompt_seconds)),
      gauge("llamacpp:predicted_tokens_seconds", "Generated tokens a second of generating time, since start-up.",
            ratio(num_generated_tokens, stats.generation_seconds)),
      gauge("llamacpp:requests_processing", "Sequences running.", stats.num_running),
      gauge("llamacpp:requests_deferred", "Sequences queued.", stats.num_queued),
      gauge("llamacpp:kv_cache_tokens", "Tokens of the context pool in use.", stats.num_context_tokens_used),
      gauge("llamacpp:kv_cache_usage_ratio", "Share of the context pool in use.",
            ratio(stats.num_context_tokens_used, model.context_tokens)),
      gauge("outrider_context_tokens", "Size of the context pool.", model.context_tokens),
      gauge("outrider_max_sequences", "Sequences that may run at once.", model.max_sequences),
      gauge("outrider_info", "Always 1; the labels say what is running.", 1,
            {{"version", OUTRIDER_VERSION},
             {"model", engine::replace_invalid_utf8(service.model_id)},
             {"device", model.device}}),
      memory_family(stats.memory),
      counter("llamacpp:spec_decode_num_draft_tokens_total", "Draft tokens verified.",
              static_cast<double>(stats.drafts.by_length.num_tokens())),
      counter("llamacpp:spec_decode_num_accepted_tokens_total", "Draft tokens accepted.",
              static_cast<double>(stats.drafts.by_accepted.num_tokens())),
      counter("llamacpp:spec_decode_num_drafts_total", "Drafts verified.",
              static_cast<double>(stats.drafts.by_length.num_reaching(1))),
      accepted_by_position(stats.drafts.by_accepted, model.max_drafts),
      length_histogram(stats.drafts.by_length, model.max_drafts),
  };
}

}  // namespace

http::Reply get_metrics(const Call& call) {
  if (!call.service.settings.metrics) throw ApiError(501, "Metrics are off; start the server with --metrics");
  return http::Response{.body = prometheus::TextSerializer().Serialize(collect(call.service)),
                        .content_type = "text/plain; version=0.0.4",
                        .headers = {{"Process-Start-Time-Unix", std::to_string(call.service.start_unix_seconds)}}};
}

}  // namespace outrider::server::api

namespace outrider::server::monitor {

std::span<const api::Route> monitor_routes() {
  static constexpr api::Route kMetrics{"GET", "/metrics", api::get_metrics};
  return {&kMetrics, 1};
}

}  // namespace outrider::server::monitor
