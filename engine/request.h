// What goes into the engine and what comes out.
#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "config/model_settings.h"
#include "engine/constraint.h"
#include "kernels/sampling.h"

namespace outrider::engine {

// The defaults are llama-server's. kernels/sampling.h defines the chain.
struct SamplingParams {
  float temperature = 0.8F;
  int top_k = 40;
  float top_p = 0.95F;
  float min_p = 0.05F;
  float repeat_penalty = 1;
  float frequency_penalty = 0;
  float presence_penalty = 0;
  int penalty_window_tokens = 64;                     // prompt tokens count too; -1 is the whole sequence
  std::vector<std::pair<TokenId, float>> logit_bias;  // minus infinity bans; a repeated token's biases add up
  std::optional<uint64_t> seed;                       // empty is random
};

struct Request {
  std::vector<TokenId> prompt;
  int max_new_tokens = -1;  // -1 runs until an end token or the end of the context; 0 only reads the prompt
  SamplingParams sampling;
  std::vector<std::string> stop_strings;
  bool ignore_end_tokens = false;                      // bans them
  int num_top_logprobs = -1;                           // as in kernels::SampleSettings
  bool cache_prompt = true;                            // false neither reuses a cached prefix nor leaves one
  std::shared_ptr<const ConstraintSource> constraint;  // or null
  std::vector<TokenId> end_tokens;                     // empty for the model's own
  // Also gives the log-probability of each prompt token but the first, with num_top_logprobs (0 or more) alternatives.
  bool scores_prompt = false;

  std::vector<float> adapter_scales;  // one for each of ModelInfo::adapters, or none for all 0
  int slot_id = -1;                   // see slots.h; -1 takes any
  // When the context is full, drops `num_discarded_tokens` (0 for half of what may go) after the first
  // `num_kept_tokens`, and goes on.
  bool shifts_context = false;
  int num_kept_tokens = 0;
  int num_discarded_tokens = 0;
  // Asks for Output::embedding, and for no token.
  std::optional<config::Pooling> pooling;
  int second_segment_position = 0;  // as in kernels::Run
};

struct TokenEvent {
  TokenId token = 0;
  // What became safe to show with this token: valid UTF-8 that cannot be part of a stop string. Often the token's own
  // text, sometimes empty, sometimes with text held back earlier. Control tokens add none.
  std::string text;
  float logprob = 0;
  std::vector<kernels::TokenLogprob> top_logprobs;
};

enum class FinishReason { kEndToken, kStopString, kLength, kContextFull, kCancelled, kError };

struct Finish {
  FinishReason reason = FinishReason::kLength;
  std::string text;    // held-back text, released now
  std::string detail;  // the stop string that matched, or the error's message
  int num_prompt_tokens = 0;
  int num_cached_tokens = 0;  // of the prompt, reused rather than computed
  int num_generated_tokens = 0;
  int num_drafts = 0;  // verified
  int num_accepted_drafts = 0;
  double queue_seconds = 0;
  double prompt_seconds = 0;
  double generation_seconds = 0;
  int slot_id = -1;
  bool was_shifted = false;
};

struct Output {
  // For Request::scores_prompt: each once, in order, before any generated token. They have no text.
  std::vector<TokenEvent> prompt_tokens;
  std::vector<TokenEvent> tokens;  // an end token is among them
  std::optional<Finish> finish;    // comes once, last
  // With the finish, not normalised: one row of the model's width, one for each token, or the scores of kRank.
  std::vector<float> embedding;
};

}  // namespace outrider::engine
