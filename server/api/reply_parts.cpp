#include "server/api/reply_parts.h"

#include <cmath>
#include <limits>
#include <nlohmann/json.hpp>

namespace outrider::server::api {
namespace {

void add_rates(Json& timings, const std::string& phase, int num_tokens, double seconds) {
  timings[phase + "_n"] = num_tokens;
  timings[phase + "_ms"] = seconds * 1e3;
  timings[phase + "_per_token_ms"] = num_tokens > 0 ? seconds * 1e3 / num_tokens : 0;
  timings[phase + "_per_second"] = seconds > 0 ? num_tokens / seconds : 0;
}

Json candidate_json(const Service& service, TokenId token, float logprob) {
  const std::string piece = service.spell(token);
  return {{"id", token}, {"token", piece}, {"bytes", bytes_json(piece)}, {"logprob", finite_logprob(logprob)}};
}

}  // namespace

Json timings_json(const engine::Finish& finish) {
  Json timings = {{"cache_n", finish.num_cached_tokens}};
  add_rates(timings, "prompt", finish.num_prompt_tokens - finish.num_cached_tokens, finish.prompt_seconds);
  add_rates(timings, "predicted", finish.num_generated_tokens, finish.generation_seconds);
  if (finish.num_drafts > 0) {
    timings["draft_n"] = finish.num_drafts;
    timings["draft_n_accepted"] = finish.num_accepted_drafts;
  }
  return timings;
}

Json bytes_json(std::string_view bytes) { return std::vector<unsigned char>(bytes.begin(), bytes.end()); }

float finite_logprob(float logprob) { return std::isfinite(logprob) ? logprob : std::numeric_limits<float>::lowest(); }

Json logprob_json(const Service& service, const engine::TokenEvent& event) {
  Json entry = candidate_json(service, event.token, event.logprob);
  Json& top = entry["top_logprobs"] = Json::array();
  for (const auto& [token, logprob] : event.top_logprobs) top.push_back(candidate_json(service, token, logprob));
  return entry;
}

}  // namespace outrider::server::api
