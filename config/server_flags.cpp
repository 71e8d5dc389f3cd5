#include "config/server_flags.h"

#include <algorithm>
#include <array>

#include "config/engine_flags.h"
#include "config/flag_groups.h"
#include "config/words.h"

namespace outrider::config {
namespace {

using Value = const FlagValue&;

constexpr int kYearSeconds = 365 * 86400;
constexpr int kMaxHttpThreads = 1024;

// An unset shell variable in `--api-key "$KEY"` must not leave the server open.
void append_items(Value list, std::vector<std::string>& items) {
  if (list.items().empty()) list.refuse("was given an empty value");
  for (Value item : list.items()) items.push_back(item.text());
}

bool is_visible_ascii(std::string_view text) {
  return std::ranges::all_of(text, [](char c) { return c > ' ' && c <= '~'; });
}

std::string read_host(Value value) {
  const std::vector<FlagValue> hosts = value.items();
  if (hosts.empty()) value.refuse("was given an empty value");
  if (hosts.size() > 1) value.refuse("is not supported with several addresses; 0.0.0.0 or :: listens on all");
  return hosts[0].text().ends_with(".sock") ? hosts[0].path().string() : hosts[0].text();
}

std::string read_api_prefix(Value value) {
  std::string prefix(trim(value.text()));
  if (!is_visible_ascii(prefix) || prefix.find_first_of("?#\"<>\\") != std::string::npos)
    value.expect("a path such as /llm");
  prefix.erase(prefix.find_last_not_of('/') + 1);
  return prefix.empty() || prefix.starts_with('/') ? prefix : "/" + prefix;
}

// A browser sends its origin in lower case and without a path. llama-server's "localhost" means no other origin.
std::vector<std::string> read_origins(Value list) {
  std::vector<std::string> origins;
  for (Value item : list.items()) {
    std::string origin = item.word();
    if (origin == "localhost") continue;
    origin.erase(origin.find_last_not_of('/') + 1);
    const bool is_origin = origin == "*" || origin == "null" || origin.find("://") != std::string::npos;
    if (!is_origin || !is_visible_ascii(origin)) item.expect("* or origins such as https://chat.example.com");
    origins.push_back(std::move(origin));
  }
  return origins;
}

void add_address_flags(FlagSet& flags, ServerSettings& settings) {
  flags.begin_section("Server");
  flags.add({"--host", "ADDRESS", "LLAMA_ARG_HOST",
             "Address to listen on (default 127.0.0.1); a path that ends in .sock is a Unix socket",
             [&](Value value) { settings.host = read_host(value); }});
  flags.add({"--port", "N", "LLAMA_ARG_PORT", "Port to listen on (default 8080; 0 takes a free one)",
             [&](Value value) { settings.port = value.integer(0, 65535); }});
  flags.add({"--api-prefix", "PATH", "LLAMA_ARG_API_PREFIX", "Serve every route below this path",
             [&](Value value) { settings.api_prefix = read_api_prefix(value); }});
  flags.add({.names = "-a --alias",
             .value_name = "NAMES",
             .variables = "LLAMA_ARG_ALIAS",
             .help = "The model's names in the API, separated by commas",
             .store = [&](Value value) { append_items(value, settings.aliases); },
             .adds_up = true});
  flags.add({"--metrics", "", "LLAMA_ARG_ENDPOINT_METRICS", "Serve Prometheus metrics at /metrics",
             [&](Value) { settings.metrics = true; }});
  flags.add({"--ui --webui | --no-ui --no-webui", "", "LLAMA_ARG_UI LLAMA_ARG_WEBUI",
             "Serve the page at / (default on)", [&](Value value) { settings.web_page = value.is_on(); }});
}

void add_security_flags(FlagSet& flags, ServerSettings& settings) {
  flags.begin_section("Security");
  flags.add({.names = "--api-key",
             .value_name = "KEYS",
             .variables = "LLAMA_API_KEY LLAMA_ARG_API_KEY",
             .help = "Require one of these keys, separated by commas",
             .store = [&](Value value) { append_items(value, settings.api_keys); },
             .adds_up = true,
             .is_secret = true});
  const auto store_key_file = [&](Value value) {
    if (value.text().empty()) value.refuse("was given an empty value");
    settings.api_key_files.push_back(value.path());
  };
  flags.add({"--api-key-file", "FILE", "LLAMA_ARG_API_KEY_FILE", "The same, with one key a line", store_key_file})
      .adds_up = true;
  flags.add({"--ssl-cert-file", "FILE", "LLAMA_ARG_SSL_CERT_FILE", "Serve HTTPS with this PEM certificate chain",
             [&](Value value) { settings.tls_certificate_file = value.path(); }});
  flags.add({"--ssl-key-file", "FILE", "LLAMA_ARG_SSL_KEY_FILE", "Its private key",
             [&](Value value) { settings.tls_key_file = value.path(); }});
  flags.on_finish([&settings] {
    if (settings.tls_certificate_file.empty() == settings.tls_key_file.empty()) return;
    throw UsageError("--ssl-cert-file and --ssl-key-file go together, and only one is given");
  });
  flags.add({"--cors-origins", "ORIGINS", "LLAMA_ARG_CORS_ORIGINS",
             "Origins whose pages may call the API, separated by commas, or * (default: none)",
             [&](Value value) { settings.cors_origins = read_origins(value); }});
}

void add_limit_flags(FlagSet& flags, ServerSettings& settings) {
  flags.begin_section("Limits");
  flags.add({"-to --timeout", "SECONDS", "LLAMA_ARG_TIMEOUT",
             "To read a body, or for a write to be taken (default 3600; 0 or -1 for a year)", [&](Value value) {
               const int seconds = value.integer(-1);
               settings.transfer_seconds = seconds > 0 ? std::min(seconds, kYearSeconds) : kYearSeconds;
             }});
  flags.add({"--idle-timeout", "SECONDS", "OUTRIDER_ARG_IDLE_TIMEOUT",
             "Until a request's header is complete (default 120)",
             [&](Value value) { settings.idle_seconds = value.integer(1, kYearSeconds); }});
  flags.add({"--drain-timeout", "SECONDS", "OUTRIDER_ARG_DRAIN_TIMEOUT",
             "For running requests after SIGTERM (default 60)",
             [&](Value value) { settings.drain_seconds = value.integer(0, kYearSeconds); }});
  flags.add({"--stall-timeout", "SECONDS", "OUTRIDER_ARG_STALL_TIMEOUT",
             "Of one step, until /health fails (default and 0: automatic)",
             [&](Value value) { settings.stall_seconds = value.integer(0, kYearSeconds); }});
  flags.add({"--max-connections", "N", "OUTRIDER_ARG_MAX_CONNECTIONS", "Most open connections (default 8192)",
             [&](Value value) { settings.max_connections = value.integer(1); }});
  flags.add(
      {"--max-body-size", "SIZE", "OUTRIDER_ARG_MAX_BODY_SIZE", "Largest request body (default 32M)", [&](Value value) {
         settings.max_body_bytes = value.num_bytes();
         if (settings.max_body_bytes == 0) value.expect("a size above 0");
       }});
  flags.add({"--threads-http", "N", "LLAMA_ARG_THREADS_HTTP", "Threads that read requests (default and -1: automatic)",
             [&](Value value) { settings.num_http_threads = std::clamp(value.integer(-1), 0, kMaxHttpThreads); }});
}

// llama-server's numbers are 1 for errors, 2 for warnings, 3 and 4 for information, and 5 for debugging.
LogLevel read_log_level(Value value) {
  using enum LogLevel;
  if (const std::optional<int> level = value.try_integer()) {
    return *level <= 1 ? kError : *level == 2 ? kWarning : *level <= 4 ? kInfo : kDebug;
  }
  return value.choice<LogLevel>(
      {{"off", kOff}, {"error", kError}, {"warning", kWarning}, {"info", kInfo}, {"debug", kDebug}});
}

void add_log_flags(FlagSet& flags, LogSettings& settings) {
  using enum LogFormat;
  flags.begin_section("Logs");
  flags.add({"--log-format", "auto|text|journal|json", "OUTRIDER_ARG_LOG_FORMAT",
             "The default, auto, is journal under systemd and else text", [&](Value value) {
               settings.format =
                   value.choice<LogFormat>({{"auto", kAuto}, {"text", kText}, {"journal", kJournal}, {"json", kJson}});
             }});
  flags.add(
      {"--log-jsonl | --no-log-jsonl", "", "LLAMA_ARG_LOG_JSONL", "The same as --log-format json", [&](Value value) {
         if (value.is_on() || settings.format == kJson) settings.format = value.is_on() ? kJson : kAuto;
       }});
  flags.add({"-lv --verbosity --log-verbosity", "LEVEL", "LLAMA_ARG_LOG_VERBOSITY LLAMA_LOG_VERBOSITY",
             "error or 1, warning or 2, info or 3 (default), debug or 5",
             [&](Value value) { settings.level = read_log_level(value); }});
  flags.add({"-v --verbose --log-verbose", "", "", "The same as -lv debug",
             [&](Value) { settings.level = LogLevel::kDebug; }});
  flags.add({"--log-disable", "", "", "Log nothing", [&](Value) { settings.level = LogLevel::kOff; }});
  flags.add({"--log-file", "FILE", "LLAMA_ARG_LOG_FILE LLAMA_LOG_FILE", "Write the log here as well",
             [&](Value value) { settings.file = value.path(); }});
}

// llama.cpp's editor plug-ins tell their users to start the server with one of these.
void add_preset_flags(FlagSet& flags, EngineSettings& engine, ServerSettings& server) {
  constexpr int kEditorPort = 8012;
  constexpr auto kPresets = std::to_array<std::pair<std::string_view, const char*>>({
      {"--fim-qwen-1.5b-default", "ggml-org/Qwen2.5-Coder-1.5B-Q8_0-GGUF"},
      {"--fim-qwen-3b-default", "ggml-org/Qwen2.5-Coder-3B-Q8_0-GGUF"},
      {"--fim-qwen-7b-default", "ggml-org/Qwen2.5-Coder-7B-Q8_0-GGUF"},
      {"--fim-qwen-30b-default", "ggml-org/Qwen3-Coder-30B-A3B-Instruct-Q8_0-GGUF"},
  });
  flags.begin_section("Presets for code completion", /*is_hidden=*/true);
  for (const auto& preset : kPresets) {
    const std::string repo = preset.second;
    flags.add({preset.first, "", "", "-hf " + repo + " --port " + std::to_string(kEditorPort),
               [&engine, &server, repo](Value) {
                 engine.hub_model = repo;
                 server.port = kEditorPort;
               }});
  }
}

// With the sampling that the models' authors advise. The context and the sequences are left to fit the memory.
void add_gpt_oss_preset_flags(FlagSet& flags, EngineSettings& engine, ServerSettings& server) {
  constexpr int kPort = 8013;
  constexpr auto kPresets = std::to_array<std::pair<std::string_view, const char*>>({
      {"--gpt-oss-20b-default", "ggml-org/gpt-oss-20b-GGUF:MXFP4"},
      {"--gpt-oss-120b-default", "ggml-org/gpt-oss-120b-GGUF:MXFP4"},
  });
  flags.begin_section("Presets for gpt-oss", /*is_hidden=*/true);
  for (const auto& preset : kPresets) {
    const std::string repo = preset.second;
    flags.add({preset.first, "", "",
               "-hf " + repo + " --port " + std::to_string(kPort) + " --temp 1 --top-k 0 --top-p 1 --min-p 0.01",
               [&engine, &server, repo](Value) {
                 engine.hub_model = repo;
                 server.port = kPort;
                 server.defaults.temperature = 1;
                 server.defaults.top_k = 0;
                 server.defaults.top_p = 1;
                 server.defaults.min_p = 0.01F;
               }});
  }
}

}  // namespace

void add_serve_flags(FlagSet& flags, EngineSettings& engine, ServerSettings& server) {
  flags.add_other_sources();
  add_engine_flags(flags, engine);
  add_address_flags(flags, server);
  add_security_flags(flags, server);
  add_limit_flags(flags, server);
  add_chat_flags(flags, server.chat);
  add_sampling_flags(flags, server.defaults);
  flags.add({"--lora-init-without-apply", "", "", "Start every adapter at scale 0",
             [&server](Value) { server.applies_adapters = false; }});
  add_embedding_flags(flags, engine, server);
  add_slot_flags(flags, server);
  add_log_flags(flags, server.log);
  add_preset_flags(flags, engine, server);
  add_gpt_oss_preset_flags(flags, engine, server);
  add_ignored_flags(flags);
  add_refused_flags(flags);
  flags.on_finish([&flags, &server] { server.notes = flags.notes(); });
}

std::optional<int> parse_serve_flags(const std::vector<std::string>& arguments, EngineSettings& engine,
                                     ServerSettings& server) {
  FlagSet flags("outrider serve", "Serve a model over HTTP.");
  add_serve_flags(flags, engine, server);
  return parse_flags(flags, arguments);
}

ServeSettings parse_settings(const Sources& sources) {
  ServeSettings settings;
  FlagSet flags("outrider serve", "");
  add_serve_flags(flags, settings.engine, settings.server);
  flags.parse(sources);
  return settings;
}

ServeSettings parse_config_text(std::string_view text) {
  static constexpr const char* kName = "settings";
  const auto read_file = [text](const std::filesystem::path& path) {
    if (path != kName) throw std::runtime_error("files are not read here");
    return std::string(text);
  };
  return parse_settings({.arguments = {"--config", kName}, .read_file = read_file});
}

}  // namespace outrider::config
