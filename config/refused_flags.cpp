// Flags of llama-server for features that Outrider lacks. Starting without the feature would serve something else than
// was asked for, so each is refused by name, unless its value asks for what happens anyway.
#include <algorithm>

#include "config/flag_groups.h"
#include "config/words.h"

namespace outrider::config {
namespace {

struct RefusedFlag {
  std::string_view names;
  std::string_view value_name;
  std::string_view variables;
  std::string_view harmless_values;  // words or numbers; "on" or "off" for a switch
};

// An empty value is what a script passes for an option that is not in use.
bool is_harmless(const FlagValue& value, std::string_view harmless_values) {
  return value.word().empty() || std::ranges::any_of(split_words(harmless_values), [&value](std::string_view word) {
           return word == value.word() ||
                  (value.try_number() && value.try_number() == value.with_text(word).try_number());
         });
}

void add_refused(FlagSet& flags, std::string_view reason, std::initializer_list<RefusedFlag> group) {
  for (const RefusedFlag& flag : group) {
    std::string exception;
    for (const std::string_view word : split_words(flag.value_name.empty() ? "" : flag.harmless_values)) {
      exception.append(exception.empty() ? ", except with " : " or ").append(word);
    }
    const std::string verdict = "is not supported" + exception + ": " + std::string(reason);
    const auto store = [&flags, harmless_values = flag.harmless_values, verdict](const FlagValue& value) {
      if (!is_harmless(value, harmless_values)) value.refuse(verdict);
      flags.ignore(value, "it asks for what happens anyway");
    };
    flags.add({flag.names, flag.value_name, flag.variables, "It " + verdict, store});
  }
}

void add_refused_model_flags(FlagSet& flags) {
  add_refused(flags, "models are served as text only",
              {{"-mm --mmproj", "FILE", "LLAMA_ARG_MMPROJ"},
               {"-mmu --mmproj-url", "URL", "LLAMA_ARG_MMPROJ_URL"},
               {"-mv --model-vocoder", "FILE"}});
  add_refused(flags, "control vectors are not applied",
              {{"--control-vector", "FILE"}, {"--control-vector-scaled", "FILE:SCALE"}});
  add_refused(
      flags, "a server has one model; run a server for each",
      {{"--models-dir", "FOLDER", "LLAMA_ARG_MODELS_DIR"}, {"--models-preset", "FILE", "LLAMA_ARG_MODELS_PRESET"}});
  add_refused(flags, "a model comes from -m or -hf, with any further parts beside the first",
              {{"-mu --model-url", "URL", "LLAMA_ARG_MODEL_URL"},
               {"-dr --docker-repo", "REPO", "LLAMA_ARG_DOCKER_REPO"},
               {"--shard --ple", "FILES", "LLAMA_ARG_SHARD"}});
  add_refused(flags, "this preset needs a model or drafter of a kind that is not implemented; use -hf",
              {{"--embd-gemma-default"},
               {"--fim-qwen-7b-spec"},
               {"--fim-qwen-14b-spec"},
               {"--vision-gemma-4b-default"},
               {"--vision-gemma-12b-default"}});
  add_refused(flags, "the model's own metadata is used", {{"--override-kv", "KEY=TYPE:VALUE"}});
}

void add_refused_memory_flags(FlagSet& flags) {
  add_refused(flags, "a layer's cache and dense weights stay together; use -ngl or --n-cpu-moe",
              {{"-kvo --kv-offload | -nkvo --no-kv-offload", "", "LLAMA_ARG_KV_OFFLOAD", "on"},
               {"-ncffn --n-cpu-ffn", "N", "LLAMA_ARG_N_CPU_FFN", "0"}});
  add_refused(flags, "a model runs on one machine", {{"--rpc", "SERVERS", "LLAMA_ARG_RPC"}});
  add_refused(flags, "the model stays loaded", {{"--sleep-idle-seconds", "N", "", "-1"}});
}

void add_refused_sampling_flags(FlagSet& flags) {
  add_refused(flags, "the samplers are penalties, top_k, top_p, min_p and temperature",
              {{"--top-nsigma --top-n-sigma", "N", "", "-1 0"},
               {"--xtc-probability", "N", "", "0"},
               {"--typical --typical-p", "N", "", "1"},
               {"--dry-multiplier", "N", "", "0"},
               {"--adaptive-target", "N", "", "-1"},
               {"--dynatemp-range", "N", "", "0"},
               {"--mirostat", "N", "", "0"}});
  add_refused(flags, "it has no default for the whole server; send it with each request",
              {{"--ignore-eos"},
               {"-l --logit-bias", "BIAS"},
               {"-r --reverse-prompt", "TEXT"},
               {"--grammar", "GRAMMAR"},
               {"--grammar-file", "FILE"},
               {"-j --json-schema", "SCHEMA"},
               {"-jf --json-schema-file", "FILE"}});
  add_refused(flags, "control tokens are left out of the text", {{"-sp --special"}});
  add_refused(flags, "/infill puts the prefix before the suffix", {{"--spm-infill"}});
  add_refused(flags, "tool calls are always parsed; see --reasoning-format none",
              {{"--skip-chat-parsing | --no-skip-chat-parsing", "", "LLAMA_ARG_SKIP_CHAT_PARSING", "off"}});
  add_refused(flags, "drafts are always verified",
              {{"--spec-synth-len", "N", "LLAMA_ARG_SPEC_SYNTH_LEN"},
               {"--spec-synth-rates", "RATES", "LLAMA_ARG_SPEC_SYNTH_RATES"}});
}

void add_refused_server_flags(FlagSet& flags) {
  add_refused(flags, "the server runs no tools itself, and returns tool calls to the client",
              {{"--tools", "TOOLS", "LLAMA_ARG_TOOLS"},
               {"-ag --agent | -no-ag --no-agent", "", "LLAMA_ARG_AGENT", "off"},
               {"--mcp-servers-config", "FILE", "LLAMA_ARG_MCP_SERVERS_CONFIG"},
               {"--mcp-servers-json", "JSON", "LLAMA_ARG_MCP_SERVERS_JSON"},
               {"--ui-mcp-proxy --webui-mcp-proxy | --no-ui-mcp-proxy --no-webui-mcp-proxy", "",
                "LLAMA_ARG_UI_MCP_PROXY", "off"}});
  add_refused(flags, "there is no tunnel",
              {{"--connect", "", "LLAMA_ARG_CONNECT"}, {"--connect-code", "CODE", "LLAMA_ARG_CONNECT_CODE"}});
  add_refused(flags, "a port has one server; put replicas behind a proxy",
              {{"--reuse-port", "", "LLAMA_ARG_REUSE_PORT"}});
  add_refused(flags, "no files are served but the built-in page", {{"--path", "FOLDER", "LLAMA_ARG_STATIC_PATH"}});
  add_refused(flags, "prompts are never logged", {{"--log-prompts-dir", "FOLDER"}});
  add_refused(flags, "run `outrider inspect gpu`", {{"--list-devices"}});
  add_refused(flags, "downloads are in the Hugging Face cache, which `hf cache ls` lists", {{"-cl --cache-list"}});
  add_refused(flags, "there is no completion script", {{"--completion-bash"}});
}

}  // namespace

void add_refused_flags(FlagSet& flags) {
  flags.begin_section("Refused", /*is_hidden=*/true);
  add_refused_model_flags(flags);
  add_refused_memory_flags(flags);
  add_refused_sampling_flags(flags);
  add_refused_server_flags(flags);
}

}  // namespace outrider::config
