#include "server/api/reply_parts.h"

#include <algorithm>
#include <cmath>
#include <limits>
#include <nlohmann/json.hpp>
#include <random>

#include "server/api/options.h"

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

Usage usage_of(const Completion& completion) {
  Usage usage;
  for (const Choice& choice : completion.choices) {
    usage.num_generated_tokens += choice.num_tokens;
    usage.num_reasoning_tokens += choice.num_reasoning_tokens;
    if (choice.index % completion.request.choices_per_prompt != 0) continue;
    usage.num_prompt_tokens += std::ssize(completion.request.prompts[choice.prompt_index]);
    if (choice.finish) usage.num_cached_tokens += choice.finish->num_cached_tokens;
  }
  return usage;
}

std::string random_id(std::string prefix) {
  constexpr std::string_view kAlphabet = "0123456789abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ";
  thread_local std::mt19937_64 random = [] {
    std::random_device device;
    std::seed_seq seed{device(), device(), device(), device()};
    return std::mt19937_64(seed);
  }();
  for (int i = 0; i < 32; ++i) prefix += kAlphabet[random() % kAlphabet.size()];
  return prefix;
}

http::Response input_tokens_response(size_t num_tokens) {
  return json_response({{"object", "response.input_tokens"}, {"input_tokens", num_tokens}});
}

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

Json settings_json(const CompletionRequest& request) {
  const engine::Request& options = request.options;
  const engine::SamplingParams& sampling = options.sampling;
  Json biases = Json::array();
  for (const auto& [token, bias] : sampling.logit_bias) {
    biases.push_back({{"token", token}, {"bias", finite_logprob(bias)}});
  }
  Json adapters = Json::array();
  for (const float scale : options.adapter_scales) adapters.push_back({{"id", adapters.size()}, {"scale", scale}});
  return {{"seed", sampling.seed.value_or(kRandomSeed)},
          {"temperature", sampling.temperature},
          {"top_k", sampling.top_k},
          {"top_p", sampling.top_p},
          {"min_p", sampling.min_p},
          {"repeat_last_n", sampling.penalty_window_tokens},
          {"repeat_penalty", sampling.repeat_penalty},
          {"presence_penalty", sampling.presence_penalty},
          {"frequency_penalty", sampling.frequency_penalty},
          {"logit_bias", std::move(biases)},
          {"stop", options.stop_strings},
          {"n_predict", options.max_new_tokens},
          {"max_tokens", options.max_new_tokens},
          {"n_keep", options.num_kept_tokens},
          {"n_discard", options.num_discarded_tokens},
          {"ignore_eos", options.ignore_end_tokens},
          {"n_probs", std::max(0, options.num_top_logprobs)},
          {"cache_prompt", options.cache_prompt},
          {"lora", std::move(adapters)},
          {"stream", request.stream}};
}

Json bytes_json(std::string_view bytes) { return std::vector<unsigned char>(bytes.begin(), bytes.end()); }

float finite_logprob(float logprob) { return std::isfinite(logprob) ? logprob : std::numeric_limits<float>::lowest(); }

JsonList logprobs_list(const Service& service, const TokenList& tokens, size_t num_tokens) {
  const auto entry_at = [&service, &tokens](size_t index) {
    const engine::TokenEvent event = tokens.event(index);
    Json entry = candidate_json(service, event.token, event.logprob);
    Json& top = entry["top_logprobs"] = Json::array();
    for (const auto& [token, logprob] : event.top_logprobs) top.push_back(candidate_json(service, token, logprob));
    return entry;
  };
  return {num_tokens, entry_at};
}

}  // namespace outrider::server::api
