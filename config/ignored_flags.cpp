// Flags of llama-server, past and present, that tune what Outrider does not have or does another way. Each is accepted
// with a line in the log. One that would change replies, or what is served, belongs in refused_flags.cpp.
#include "config/flag_groups.h"

namespace outrider::config {
namespace {

struct IgnoredFlag {
  std::string_view names;
  std::string_view value_name;
  std::string_view variables;
};

void add_ignored(FlagSet& flags, std::string_view reason, std::initializer_list<IgnoredFlag> group) {
  for (const auto& [names, value_name, variables] : group) {
    flags.add({names, value_name, variables, std::string(reason),
               [&flags, reason](const FlagValue& value) { flags.ignore(value, reason); }});
  }
}

void add_ignored_thread_flags(FlagSet& flags) {
  add_ignored(flags, "one pool of -t threads does all the CPU's work",
              {{"-tb --threads-batch", "N"},
               {"-td --threads-draft --spec-draft-threads", "N"},
               {"-tbd --threads-batch-draft --spec-draft-threads-batch", "N"},
               {"--poll", "N"},
               {"--poll-batch", "N"},
               {"--poll-draft --spec-draft-poll", "N"},
               {"--poll-batch-draft --spec-draft-poll-batch", "N"}});
  add_ignored(flags, "threads run where the system allows; use taskset, numactl or systemd's CPUAffinity=",
              {{"-C --cpu-mask", "MASK"},
               {"-Cr --cpu-range", "RANGE"},
               {"--cpu-strict", "N"},
               {"-Cb --cpu-mask-batch", "MASK"},
               {"-Crb --cpu-range-batch", "RANGE"},
               {"--cpu-strict-batch", "N"},
               {"-Cd --cpu-mask-draft --spec-draft-cpu-mask", "MASK"},
               {"-Crd --cpu-range-draft --spec-draft-cpu-range", "RANGE"},
               {"--cpu-strict-draft --spec-draft-cpu-strict", "N"},
               {"-Cbd --cpu-mask-batch-draft --spec-draft-cpu-mask-batch", "MASK"},
               {"-Crbd --cpu-range-batch-draft --spec-draft-cpu-range-batch", "RANGE"},
               {"--cpu-strict-batch-draft --spec-draft-cpu-strict-batch", "N"},
               {"--numa", "TYPE", "LLAMA_ARG_NUMA"}});
  add_ignored(flags, "threads keep the process's priority; use nice or systemd's Nice=",
              {{"--prio", "N"},
               {"--prio-batch", "N"},
               {"--prio-draft --spec-draft-prio", "N"},
               {"--prio-batch-draft --spec-draft-prio-batch", "N"}});
}

void add_ignored_loading_flags(FlagSet& flags) {
  add_ignored(flags, "weights are loaded in one way, which the memory plan counts",
              {{"-lm --load-mode", "MODE", "LLAMA_ARG_LOAD_MODE"},
               {"-lzm --lazy-mode", "MODE", "LLAMA_ARG_LAZY_MODE"},
               {"--mmap | --no-mmap", "", "LLAMA_ARG_MMAP"},
               {"--mlock", "", "LLAMA_ARG_MLOCK"},
               {"-dio --direct-io | -ndio --no-direct-io", "", "LLAMA_ARG_DIO"},
               {"--repack | -nr --no-repack", "", "LLAMA_ARG_REPACK"},
               {"--no-host", "", "LLAMA_ARG_NO_HOST"},
               {"--check-tensors"}});
  add_ignored(flags, "weights are computed on the device that holds them",
              {{"--op-offload | --no-op-offload"},
               {"--moe-cache-mib", "N", "LLAMA_ARG_MOE_CACHE_MIB"},
               {"--moe-cache-cpu-share", "F", "LLAMA_ARG_MOE_CACHE_CPU_SHARE"}});
  add_ignored(flags, "fitting has its own least context; -c fixes one",
              {{"-fitc --fit-ctx", "N", "LLAMA_ARG_FIT_CTX"}});
  add_ignored(flags, "the server always warms up before it is ready", {{"--warmup | --no-warmup"}});
}

void add_ignored_cache_flags(FlagSet& flags) {
  add_ignored(flags, "all sequences share one paged pool, and any may use all of it",
              {{"-kvu --kv-unified | -no-kvu --no-kv-unified", "", "LLAMA_ARG_KV_UNIFIED"},
               {"-dt --defrag-thold", "N", "LLAMA_ARG_DEFRAG_THOLD"}});
  add_ignored(flags, "a windowed layer holds only its window, and prompts are reused from snapshots of it",
              {{"--swa-full", "", "LLAMA_ARG_SWA_FULL"}});
  add_ignored(flags, "any request reuses the longest prefix that any other has left",
              {{"--cache-reuse", "N", "LLAMA_ARG_CACHE_REUSE"},
               {"-sps --slot-prompt-similarity", "F"},
               {"--cache-idle-slots --clear-idle | --no-cache-idle-slots --no-clear-idle", "",
                "LLAMA_ARG_CACHE_IDLE_SLOTS LLAMA_ARG_CLEAR_IDLE"},
               {"-cms --checkpoint-min-step", "N", "LLAMA_ARG_CHECKPOINT_MIN_SPACING_NT"},
               {"-cpent --checkpoint-every-n-tokens", "N", "LLAMA_ARG_CHECKPOINT_EVERY_NT"}});
  add_ignored(flags, "batching is always continuous",
              {{"-cb --cont-batching | -nocb --no-cont-batching", "", "LLAMA_ARG_CONT_BATCHING"}});
}

void add_ignored_sampling_flags(FlagSet& flags) {
  add_ignored(flags, "sampling always runs where the logits are",
              {{"-bs --backend-sampling", "", "LLAMA_ARG_BACKEND_SAMPLING"},
               {"--spec-draft-backend-sampling | --no-spec-draft-backend-sampling", "",
                "LLAMA_ARG_SPEC_DRAFT_BACKEND_SAMPLING"}});
  add_ignored(flags, "it tunes a sampler that is off",
              {{"--xtc-threshold", "N"},
               {"--dry-base", "N"},
               {"--dry-allowed-length", "N"},
               {"--dry-penalty-last-n", "N"},
               {"--dry-sequence-breaker", "TEXT"},
               {"--adaptive-decay", "N"},
               {"--dynatemp-exp", "N"},
               {"--mirostat-lr", "N"},
               {"--mirostat-ent", "N"}});
  add_ignored(flags, "chat templates are always rendered with Jinja",
              {{"--jinja | --no-jinja", "", "LLAMA_ARG_JINJA"}});
  add_ignored(flags, "reasoning that reaches its budget is closed without a message",
              {{"--reasoning-budget-message", "TEXT", "LLAMA_ARG_THINK_BUDGET_MESSAGE"}});
}

void add_ignored_draft_flags(FlagSet& flags) {
  add_ignored(
      flags, "the drafter shares the model's device, cache and steps",
      {{"-devd --device-draft --spec-draft-device", "DEVICES"},
       {"-otd --override-tensor-draft --spec-draft-override-tensor", "RULES"},
       {"-cmoed --cpu-moe-draft --spec-draft-cpu-moe", "", "LLAMA_ARG_SPEC_DRAFT_CPU_MOE"},
       {"-ncmoed --n-cpu-moe-draft --spec-draft-n-cpu-moe --spec-draft-ncmoe", "N", "LLAMA_ARG_SPEC_DRAFT_N_CPU_MOE"},
       {"-ctkd --cache-type-k-draft --spec-draft-type-k", "TYPE", "LLAMA_ARG_SPEC_DRAFT_CACHE_TYPE_K"},
       {"-ctvd --cache-type-v-draft --spec-draft-type-v", "TYPE", "LLAMA_ARG_SPEC_DRAFT_CACHE_TYPE_V"},
       {"-cd --ctx-size-draft --spec-draft-ctx-size", "N", "LLAMA_ARG_CTX_SIZE_DRAFT"},
       {"--spec-draft-n-ubatch", "N", "LLAMA_ARG_SPEC_DRAFT_N_UBATCH"}});
  add_ignored(flags, "drafts do not branch",
              {{"--draft-p-split --spec-draft-p-split", "P", "LLAMA_ARG_SPEC_DRAFT_P_SPLIT"}});
  add_ignored(flags, "there is one n-gram drafter, which looks in the sequence itself and chooses its own lengths",
              {{"-lcs --lookup-cache-static", "FILE"},
               {"-lcd --lookup-cache-dynamic", "FILE"},
               {"--spec-ngram-mod-n-min", "N"},
               {"--spec-ngram-mod-n-max", "N"},
               {"--spec-ngram-mod-n-match", "N"},
               {"--spec-ngram-simple-size-n", "N"},
               {"--spec-ngram-simple-size-m", "N"},
               {"--spec-ngram-simple-min-hits", "N"},
               {"--spec-ngram-map-k-size-n", "N"},
               {"--spec-ngram-map-k-size-m", "N"},
               {"--spec-ngram-map-k-min-hits", "N"},
               {"--spec-ngram-map-k4v-size-n", "N"},
               {"--spec-ngram-map-k4v-size-m", "N"},
               {"--spec-ngram-map-k4v-min-hits", "N"},
               {"--spec-ngram-size-n", "N"},
               {"--spec-ngram-size-m", "N"},
               {"--spec-ngram-min-hits", "N"}});
}

void add_ignored_server_flags(FlagSet& flags) {
  add_ignored(flags, "--log-format chooses how a line looks",
              {{"--log-colors", "[on|off|auto]", "LLAMA_ARG_LOG_COLORS"},
               {"--log-prefix | --no-log-prefix", "", "LLAMA_ARG_LOG_PREFIX"},
               {"--log-timestamps | --no-log-timestamps", "", "LLAMA_ARG_LOG_TIMESTAMPS"}});
  add_ignored(flags, "prompts are never logged", {{"--verbose-prompt"}});
  add_ignored(flags, "replies always carry their timings", {{"--perf | --no-perf", "", "LLAMA_ARG_PERF"}});
  add_ignored(flags, "no flag holds a prompt", {{"-e --escape | --no-escape"}});
  add_ignored(flags, "/props can be read, and never changed", {{"--props", "", "LLAMA_ARG_ENDPOINT_PROPS"}});
  add_ignored(flags, "a model has no tags", {{"--tags", "TAGS", "LLAMA_ARG_TAGS"}});
  add_ignored(flags, "a stream gets a comment line after 30 s of silence",
              {{"--sse-ping-interval", "N", "LLAMA_ARG_SSE_PING_INTERVAL"}});
  add_ignored(flags, "an origin that --cors-origins lists may use any method, header and credentials",
              {{"--cors-methods", "METHODS", "LLAMA_ARG_CORS_METHODS"},
               {"--cors-headers", "HEADERS", "LLAMA_ARG_CORS_HEADERS"},
               {"--cors-credentials | --no-cors-credentials", "", "LLAMA_ARG_CORS_CREDENTIALS"}});
  add_ignored(flags, "the built-in page has no such settings",
              {{"--ui-config --webui-config", "JSON", "LLAMA_ARG_UI_CONFIG"},
               {"--ui-config-file --webui-config-file", "FILE", "LLAMA_ARG_UI_CONFIG_FILE"}});
}

// The flag that would turn each of these features on is refused.
void add_ignored_feature_flags(FlagSet& flags) {
  add_ignored(flags, "models are served as text only",
              {{"--mmproj-auto | --no-mmproj --no-mmproj-auto", "", "LLAMA_ARG_MMPROJ_AUTO"},
               {"--mmproj-offload | --no-mmproj-offload", "", "LLAMA_ARG_MMPROJ_OFFLOAD"},
               {"-mmdev --mmproj-device", "DEVICE"},
               {"--image-min-tokens", "N", "LLAMA_ARG_IMAGE_MIN_TOKENS"},
               {"--image-max-tokens", "N", "LLAMA_ARG_IMAGE_MAX_TOKENS"},
               {"--mtmd-batch-max-tokens", "N", "LLAMA_ARG_MTMD_BATCH_MAX_TOKENS"},
               {"--video-fps", "N", "LLAMA_ARG_VIDEO_FPS"},
               {"--video-timestamp-interval", "N", "LLAMA_ARG_VIDEO_TIMESTAMP_INTERVAL"},
               {"--video-ffmpeg-dir", "FOLDER", "LLAMA_ARG_VIDEO_FFMPEG_DIR"},
               {"--media-path", "FOLDER"},
               {"--media-allow-private-urls", "", "LLAMA_ARG_MEDIA_ALLOW_PRIVATE_URLS"},
               {"--tts-lang", "LANGUAGE"},
               {"--tts-voice", "VOICE"}});
  add_ignored(flags, "no control vector is loaded", {{"--control-vector-layer-range", "START END"}});
  add_ignored(flags, "a server has one model",
              {{"--models-max", "N", "LLAMA_ARG_MODELS_MAX"},
               {"--models-memory-margin", "N", "LLAMA_ARG_MODELS_MEMORY_MARGIN"},
               {"--models-autoload | --no-models-autoload", "", "LLAMA_ARG_MODELS_AUTOLOAD"}});
  add_ignored(flags, "the server runs no tools itself",
              {{"--tools-runtime", "RUNTIME", "LLAMA_ARG_TOOLS_RUNTIME"},
               {"--allow-unauthenticated-tools", "", "LLAMA_ARG_ALLOW_UNAUTHENTICATED_TOOLS"},
               {"--ui-mcp-proxy-allow-private-urls", "", "LLAMA_ARG_UI_MCP_PROXY_ALLOW_PRIVATE_URLS"}});
}

}  // namespace

void add_ignored_flags(FlagSet& flags) {
  flags.begin_section("Accepted and ignored", /*is_hidden=*/true);
  add_ignored_thread_flags(flags);
  add_ignored_loading_flags(flags);
  add_ignored_cache_flags(flags);
  add_ignored_sampling_flags(flags);
  add_ignored_draft_flags(flags);
  add_ignored_server_flags(flags);
  add_ignored_feature_flags(flags);
}

}  // namespace outrider::config
