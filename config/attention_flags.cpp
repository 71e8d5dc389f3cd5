// The types of the KV cache, and RoPE.
#include "config/flag_groups.h"

namespace outrider::config {
namespace {

using Value = const FlagValue&;

// An empty value is what a script passes for an option that is not in use.
CacheType read_cache_type(Value value) {
  using enum CacheType;
  if (value.word().empty()) return kF16;
  return value.choice<CacheType>({{"f16", kF16}, {"bf16", kBF16}, {"q8_0", kQ8_0}, {"q4_0", kQ4_0}});
}

// Empty for `unset`, which is llama-server's way to ask for the model's own.
std::optional<double> read_rope_number(Value value, float unset, float lowest, float highest) {
  if (value.word().empty() || value.try_number() == unset) return std::nullopt;
  return value.number(lowest, highest);
}

void add_rope_flags(FlagSet& flags, RopeSettings& rope) {
  constexpr float kMaxFactor = 1e4F;
  flags.add({"--rope-scaling", "none|linear|yarn", "LLAMA_ARG_ROPE_SCALING_TYPE",
             "How RoPE is stretched (default: the model's, or linear)", [&](Value value) {
               if (value.word().empty()) return;
               rope.scaling = value.choice<const char*>({{"none", "none"}, {"linear", "linear"}, {"yarn", "yarn"}});
             }});
  flags.add({.names = "--rope-scale",
             .value_name = "N",
             .variables = "LLAMA_ARG_ROPE_SCALE",
             .help = "Stretch RoPE over N times the context (default: the model's)",
             .store = [&](Value value) { rope.factor = read_rope_number(value, 0, 1 / kMaxFactor, kMaxFactor); },
             .rival = "--rope-freq-scale"});
  const auto store_inverse = [&](Value value) {
    if (const auto scale = read_rope_number(value, 0, 1 / kMaxFactor, kMaxFactor)) rope.factor = 1 / *scale;
  };
  flags.add({.names = "--rope-freq-scale",
             .value_name = "N",
             .variables = "LLAMA_ARG_ROPE_FREQ_SCALE",
             .help = "The same as --rope-scale 1/N",
             .store = store_inverse,
             .rival = "--rope-scale"});
  flags.add({"--rope-freq-base", "N", "LLAMA_ARG_ROPE_FREQ_BASE",
             "The base of RoPE's frequencies (default and 0: the model's)",
             [&](Value value) { rope.base = read_rope_number(value, 0, 2, 1e12F); }});
}

void add_yarn_flags(FlagSet& flags, RopeSettings& rope) {
  flags.add({"--yarn-orig-ctx", "N", "LLAMA_ARG_YARN_ORIG_CTX",
             "The context that YaRN stretches (default and 0: the model's)", [&](Value value) {
               if (!value.word().empty() && value.integer(0) > 0) rope.original_context_tokens = value.integer(0);
             }});
  flags.add({"--yarn-ext-factor", "N", "LLAMA_ARG_YARN_EXT_FACTOR",
             "How far fast pairs keep their frequency, from 0 to 1 (default and -1: 1 with YaRN, else 0)",
             [&](Value value) { rope.extrapolation_factor = read_rope_number(value, -1, 0, 1); }});
  flags.add({"--yarn-attn-factor", "N", "LLAMA_ARG_YARN_ATTN_FACTOR",
             "Multiplies RoPE's cosines and sines (default and -1: 1)",
             [&](Value value) { rope.attention_factor = read_rope_number(value, -1, 0.01F, 100); }});
  flags.add({"--yarn-beta-fast", "N", "LLAMA_ARG_YARN_BETA_FAST",
             "Pairs with more turns in that context are not slowed (default and -1: the model's, or 32)",
             [&](Value value) { rope.beta_fast = read_rope_number(value, -1, 0.001F, 1e6F); }});
  flags.add({"--yarn-beta-slow", "N", "LLAMA_ARG_YARN_BETA_SLOW",
             "Pairs with fewer turns are slowed in full (default and -1: the model's, or 1)",
             [&](Value value) { rope.beta_slow = read_rope_number(value, -1, 0.001F, 1e6F); }});
}

}  // namespace

void add_attention_flags(FlagSet& flags, ModelSettings& settings) {
  flags.begin_section("Attention");
  flags.add({"-ctk --cache-type-k", "TYPE", "LLAMA_ARG_CACHE_TYPE_K",
             "Cached keys: f16, bf16, q8_0 or q4_0 (default f16)",
             [&](Value value) { settings.key_type = read_cache_type(value); }});
  flags.add({"-ctv --cache-type-v", "TYPE", "LLAMA_ARG_CACHE_TYPE_V", "Cached values, likewise",
             [&](Value value) { settings.value_type = read_cache_type(value); }});
  add_rope_flags(flags, settings.rope);
  add_yarn_flags(flags, settings.rope);
}

}  // namespace outrider::config
