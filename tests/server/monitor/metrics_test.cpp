// From totals to the text of a scrape.
#include <map>
#include <sstream>
#include <thread>

#include "server/monitor/recorder.h"
#include "server/monitor/snapshot.h"
#include "tests/catch.h"

namespace outrider::server::monitor {
namespace {

using Samples = std::map<std::string, double>;  // by name, labels included

Samples scrape(const Snapshot& snapshot) {
  Samples samples;
  std::istringstream lines(format_metrics(snapshot));
  for (std::string line; std::getline(lines, line);) {
    if (line.starts_with('#')) continue;
    const size_t space = line.rfind(' ');
    REQUIRE(samples.emplace(line.substr(0, space), std::stod(line.substr(space))).second);
  }
  return samples;
}

Samples scrape(const Recorder& recorder) { return scrape({.model = {}, .requests = recorder.totals()}); }

void check_samples(const Samples& samples, const Samples& expected) {
  for (const auto& [name, value] : expected) {
    INFO(name);
    REQUIRE(samples.contains(name));
    CHECK(samples.at(name) == value);
  }
}

// No two figures are alike, so that a metric that reads the wrong one fails.
Samples scrape_busy_server() {
  const engine::ModelInfo model{.device = "cuda:0",
                                .context_tokens = 4000,
                                .max_sequences = 8,
                                .max_drafts = 2,
                                .num_layers = 64,
                                .num_gpu_layers = 32,
                                .num_cpu_expert_layers = 9};
  return scrape({.model = model,
                 .model_id = "m",
                 .start_unix_seconds = 1'800'000'001,
                 .stats = {.num_prompt_tokens = 123'456'789'012,
                           .num_generated_tokens = 500,
                           .num_steps = 200,
                           .prompt_seconds = 4,
                           .generation_seconds = 2.5,
                           .num_running = 7,
                           .num_queued = 13,
                           .num_context_tokens_used = 1000,
                           .drafts = {.by_length = {{5, 10, 20}}, .by_accepted = {{21, 11, 3}}},
                           .num_cached_prompt_tokens = 640,
                           .num_cache_lookups = 41,
                           .num_cache_hits = 37,
                           .num_evictions = 29,
                           .num_pauses = 23,
                           .num_refusals = 19,
                           .num_step_runs = 700,
                           .longest_sequence_tokens = 901,
                           .num_idle_cached_tokens = 192,
                           .is_short_of_memory = true,
                           .stalled_seconds = 1.5,
                           .memory = {{"cuda:0", "weights", 17'000'000'001}, {"host", "staging", 111}},
                           .reserved_memory = {{"cuda:0", "kv_cache", 222}},
                           .pools = {{"cuda:0", 333, 444}}}});
}

TEST_CASE("the metrics of version 0.1 keep their names, labels and meanings") {
  check_samples(scrape_busy_server(),
                {{"llamacpp:prompt_tokens_total", 123'456'789'012},
                 {"llamacpp:prompt_seconds_total", 4},
                 {"llamacpp:tokens_predicted_total", 500},
                 {"llamacpp:tokens_predicted_seconds_total", 2.5},
                 {"llamacpp:n_decode_total", 200},
                 {"llamacpp:prompt_tokens_seconds", 30'864'197'253},
                 {"llamacpp:predicted_tokens_seconds", 200},
                 {"llamacpp:requests_processing", 7},
                 {"llamacpp:requests_deferred", 13},
                 {"llamacpp:kv_cache_tokens", 1000},
                 {"llamacpp:kv_cache_usage_ratio", 0.25},
                 {"llamacpp:spec_decode_num_drafts_total", 30},
                 {"llamacpp:spec_decode_num_draft_tokens_total", 50},
                 {"llamacpp:spec_decode_num_accepted_tokens_total", 17},
                 {R"(llamacpp:spec_decode_num_accepted_tokens_per_pos_total{position="0"})", 14},
                 {R"(llamacpp:spec_decode_num_accepted_tokens_per_pos_total{position="1"})", 3},
                 {R"(outrider_draft_length_bucket{le="0"})", 5},
                 {R"(outrider_draft_length_bucket{le="1"})", 15},
                 {R"(outrider_draft_length_bucket{le="2"})", 35},
                 {R"(outrider_draft_length_bucket{le="+Inf"})", 35},
                 {"outrider_draft_length_sum", 50},
                 {"outrider_context_tokens", 4000},
                 {"outrider_max_sequences", 8},
                 {R"(outrider_memory_used_bytes{pool="cuda:0",purpose="weights"})", 17'000'000'001},
                 {R"(outrider_memory_used_bytes{pool="host",purpose="staging"})", 111},
                 {"outrider_info{version=\"" OUTRIDER_VERSION R"(",model="m",device="cuda:0"})", 1}});
}

TEST_CASE("the cache, the governor and the placement have their metrics") {
  check_samples(scrape_busy_server(), {{"llamacpp:prompt_tokens_cached_total", 640},
                                       {"llamacpp:n_tokens_max", 901},
                                       {"llamacpp:n_busy_slots_per_decode", 3.5},
                                       {"outrider_step_sequences_total", 700},
                                       {"outrider_load_ratio", 2.5},
                                       {"outrider_cache_lookups_total", 41},
                                       {"outrider_cache_hits_total", 37},
                                       {"outrider_cache_evictions_total", 29},
                                       {"outrider_cache_idle_tokens", 192},
                                       {"outrider_pauses_total", 23},
                                       {"outrider_refusals_total", 19},
                                       {"outrider_memory_short", 1},
                                       {"outrider_stalled_seconds", 1.5},
                                       {R"(outrider_memory_reserved_bytes{pool="cuda:0",purpose="kv_cache"})", 222},
                                       {R"(outrider_memory_budget_bytes{pool="cuda:0"})", 333},
                                       {R"(outrider_memory_measured_bytes{pool="cuda:0"})", 444},
                                       {"outrider_model_layers", 64},
                                       {"outrider_gpu_layers", 32},
                                       {"outrider_cpu_expert_layers", 9},
                                       {"outrider_cpu_fallback", 0},
                                       {"outrider_start_time_seconds", 1'800'000'001}});
  CHECK(scrape({.model = {.cpu_fallback_cause = "no driver"}}).at("outrider_cpu_fallback") == 1);
}

TEST_CASE("a server that has done nothing shows zeros, and no quotient of them") {
  for (const auto& [name, value] : scrape(Recorder())) {
    INFO(name);
    CHECK(value == (name.find("_info{") == std::string::npos ? 0 : 1));
  }
}

TEST_CASE("a model's own text stays inside its label") {
  const std::string text = format_metrics({.model = {.architecture = "\xFF"}, .model_id = "a\"} 1\nb\\"});
  CHECK_THAT(text, ContainsSubstring(R"(model="a\"} 1\nb\\",)"));
  CHECK_THAT(text, ContainsSubstring("architecture=\"\uFFFD\""));
}

TEST_CASE("a bucket holds the values up to its bound, and the last one the rest") {
  Recorder recorder;
  for (const double seconds : {0.0, 0.25, 0.375, 7200.0}) recorder.note_first_token(seconds);
  check_samples(scrape(recorder), {{R"(outrider_time_to_first_token_seconds_bucket{le="0.001"})", 1},
                                   {R"(outrider_time_to_first_token_seconds_bucket{le="0.15"})", 1},
                                   {R"(outrider_time_to_first_token_seconds_bucket{le="0.25"})", 2},
                                   {R"(outrider_time_to_first_token_seconds_bucket{le="3600"})", 3},
                                   {R"(outrider_time_to_first_token_seconds_bucket{le="+Inf"})", 4},
                                   {"outrider_time_to_first_token_seconds_count", 4},
                                   {"outrider_time_to_first_token_seconds_sum", 7200.625}});
}

TEST_CASE("tokens that come together share their wait") {
  Recorder recorder;
  recorder.note_later_tokens(4, 1);
  recorder.note_later_tokens(0, 9);
  check_samples(scrape(recorder), {{R"(outrider_inter_token_seconds_bucket{le="0.15"})", 0},
                                   {R"(outrider_inter_token_seconds_bucket{le="0.25"})", 4},
                                   {"outrider_inter_token_seconds_sum", 1}});
}

TEST_CASE("every request has an outcome, and only those that ran to their end have times") {
  Recorder recorder;
  recorder.note_finish({.num_prompt_tokens = 30, .num_generated_tokens = 12, .queue_seconds = 0.5}, 3);
  recorder.note_finish({.reason = engine::FinishReason::kError, .queue_seconds = 1}, 1);
  recorder.note_finish({.reason = engine::FinishReason::kCancelled, .queue_seconds = 1}, 1);
  recorder.note_abandoned();
  check_samples(scrape(recorder), {{R"(outrider_requests_total{outcome="length"})", 1},
                                   {R"(outrider_requests_total{outcome="error"})", 1},
                                   {R"(outrider_requests_total{outcome="cancelled"})", 1},
                                   {R"(outrider_requests_total{outcome="abandoned"})", 1},
                                   {R"(outrider_requests_total{outcome="end_token"})", 0},
                                   {"outrider_request_seconds_count", 1},
                                   {"outrider_request_seconds_sum", 3},
                                   {"outrider_queue_seconds_sum", 0.5},
                                   {"outrider_request_prompt_tokens_sum", 30},
                                   {"outrider_request_generated_tokens_sum", 12}});
}

TEST_CASE("a scrape is no response to count, unless it was refused") {
  Recorder recorder;
  const Samples before = scrape(recorder);
  recorder.note_response("/metrics", 200);
  CHECK(scrape(recorder) == before);
  recorder.note_response("/metrics", 401);
  CHECK(scrape(recorder).at(R"(outrider_http_responses_total{route="/metrics",code="401"})") == 1);
}

TEST_CASE("nothing is lost when threads record at once") {
  Recorder recorder;
  {
    std::array<std::jthread, 4> threads;
    for (std::jthread& thread : threads) {
      thread = std::jthread([&] {
        for (int i = 0; i < 5000; ++i) {
          recorder.note_later_tokens(2, 0.5);
          recorder.note_response("/completion", 200);
        }
      });
    }
  }
  check_samples(scrape(recorder), {{"outrider_inter_token_seconds_count", 40'000},
                                   {"outrider_inter_token_seconds_sum", 10'000},
                                   {R"(outrider_http_responses_total{route="/completion",code="200"})", 20'000}});
}

}  // namespace
}  // namespace outrider::server::monitor
