#include <algorithm>
#include <memory>

#include "config/flag_groups.h"

namespace outrider::config {
namespace {

using Value = const FlagValue&;

constexpr float kMaxMagnitude = 1e6F;  // as for a request's fields

// llama-server's letters for the samplers that we have, in the one order that we apply them.
constexpr std::string_view kChain = "ekpmt";
// The others do nothing unless one of their own flags, which are refused, turns them on.
constexpr std::string_view kIdleSamplers = "dsyxa";

std::string letters_of_samplers(Value names) {
  std::string letters;
  for (Value name : names.items(";,")) {
    std::string word = name.word();
    std::erase_if(word, [](char c) { return c == '-' || c == '_'; });
    letters += name.with_text(word).choice<char>({{"penalties", 'e'},
                                                  {"topk", 'k'},
                                                  {"topp", 'p'},
                                                  {"nucleus", 'p'},
                                                  {"minp", 'm'},
                                                  {"temperature", 't'},
                                                  {"temp", 't'},
                                                  {"dry", 'd'},
                                                  {"topnsigma", 's'},
                                                  {"typp", 'y'},
                                                  {"typ", 'y'},
                                                  {"typical", 'y'},
                                                  {"typicalp", 'y'},
                                                  {"xtc", 'x'},
                                                  {"adaptivep", 'a'}});
  }
  return letters;
}

std::string read_chain(Value given, const std::string& letters) {
  std::string chain;
  for (const char letter : letters) {
    if (kIdleSamplers.find(letter) != std::string_view::npos) continue;
    const size_t position = kChain.find(letter);
    if (position == std::string_view::npos || (!chain.empty() && position <= kChain.find(chain.back()))) {
      given.expect("samplers in the order penalties, top_k, top_p, min_p, temperature");
    }
    chain += letter;
  }
  return chain;
}

void turn_off_unlisted(const std::string& chain, RequestDefaults& defaults) {
  const auto lacks = [&chain](char letter) { return chain.find(letter) == std::string::npos; };
  if (lacks('e')) defaults.penalty_window_tokens = 0;
  if (lacks('k')) defaults.top_k = 0;
  if (lacks('p')) defaults.top_p = 1;
  if (lacks('m')) defaults.min_p = 0;
  if (lacks('t')) defaults.temperature = 1;
}

void add_chain_flags(FlagSet& flags, RequestDefaults& defaults) {
  const auto chain = std::make_shared<std::string>(kChain);
  flags.add({"--samplers", "NAMES", "", "Those left out of penalties;top_k;top_p;min_p;temperature are off",
             [chain](Value value) { *chain = read_chain(value, letters_of_samplers(value)); }});
  flags.add({"--sampler-seq --sampling-seq", "LETTERS", "", "The same, as letters of ekpmt",
             [chain](Value value) { *chain = read_chain(value, value.word()); }});
  flags.on_finish([chain, &defaults] { turn_off_unlisted(*chain, defaults); });
}

void add_penalty_flags(FlagSet& flags, RequestDefaults& defaults) {
  flags.add({"--repeat-penalty", "N", "LLAMA_ARG_REPEAT_PENALTY", "repeat_penalty (default 1)",
             [&](Value value) { defaults.repeat_penalty = value.number(1 / kMaxMagnitude, kMaxMagnitude); }});
  flags.add({"--presence-penalty", "N", "LLAMA_ARG_PRESENCE_PENALTY", "presence_penalty (default 0)",
             [&](Value value) { defaults.presence_penalty = value.number(-kMaxMagnitude, kMaxMagnitude); }});
  flags.add({"--frequency-penalty", "N", "LLAMA_ARG_FREQUENCY_PENALTY", "frequency_penalty (default 0)",
             [&](Value value) { defaults.frequency_penalty = value.number(-kMaxMagnitude, kMaxMagnitude); }});
  flags.add({"--repeat-last-n", "N", "", "Tokens that the penalties look back on (default 64; -1 for all)",
             [&](Value value) { defaults.penalty_window_tokens = value.integer(-1); }});
}

// llama-server's seeds have 32 bits, so its -1 may be written as the largest of them.
std::optional<uint64_t> read_default_seed(Value value) {
  if (value.try_integer() == -1 || value.unsigned_integer() == UINT32_MAX) return std::nullopt;
  return value.unsigned_integer();
}

}  // namespace

void add_sampling_flags(FlagSet& flags, RequestDefaults& defaults) {
  flags.begin_section("Defaults of requests");
  flags.add({"-n --predict --n-predict", "N", "LLAMA_ARG_N_PREDICT", "Most tokens to generate (default -1: no limit)",
             [&](Value value) { defaults.max_new_tokens = std::max(-1, value.integer(-2)); }});
  flags.add({"--temp --temperature", "N", "LLAMA_ARG_TEMPERATURE", "temperature (default 0.8; 0 is greedy)",
             [&](Value value) { defaults.temperature = std::max(0.0F, value.number(-kMaxMagnitude, kMaxMagnitude)); }});
  flags.add({"--top-k", "N", "LLAMA_ARG_TOP_K", "top_k (default 40; 0 is off)",
             [&](Value value) { defaults.top_k = std::max(0, value.integer(-1)); }});
  flags.add({"--top-p", "P", "LLAMA_ARG_TOP_P", "top_p (default 0.95; 1 is off)",
             [&](Value value) { defaults.top_p = value.number(0, 1); }});
  flags.add({"--min-p", "P", "LLAMA_ARG_MIN_P", "min_p (default 0.05; 0 is off)",
             [&](Value value) { defaults.min_p = value.number(0, 1); }});
  add_penalty_flags(flags, defaults);
  add_chain_flags(flags, defaults);
  flags.add({"-s --seed", "N", "", "seed (default -1: a new one for each request)",
             [&](Value value) { defaults.seed = read_default_seed(value); }});
  flags.add({"--cache-prompt | --no-cache-prompt", "", "LLAMA_ARG_CACHE_PROMPT",
             "Reuse what earlier requests computed of a prompt (default on)",
             [&](Value value) { defaults.cache_prompt = value.is_on(); }});
}

}  // namespace outrider::config
