// What the operator chooses about the HTTP server.
#pragma once

#include <cstddef>
#include <cstdint>
#include <filesystem>
#include <optional>
#include <string>
#include <vector>

namespace outrider::config {

struct ChatSettings {
  std::string template_source;         // --chat-template, or the text of --chat-template-file; empty is the model's
  std::string template_variables;      // --chat-template-kwargs: a JSON object, or empty
  std::optional<bool> reasoning;       // --reasoning on|off; empty leaves it to the template
  std::string reasoning_effort;        // --reasoning-effort; empty likewise
  int reasoning_budget_tokens = -1;    // --reasoning-budget; -1 for no limit
  bool extracts_reasoning = true;      // --reasoning-format none leaves it in the content
  bool continues_last_message = true;  // --no-prefill-assistant
};

// For the fields that a request leaves out. An empty one has llama-server's default.
struct RequestDefaults {
  std::optional<float> temperature;
  std::optional<int> top_k;
  std::optional<float> top_p;
  std::optional<float> min_p;
  std::optional<float> repeat_penalty;
  std::optional<float> frequency_penalty;
  std::optional<float> presence_penalty;
  std::optional<int> penalty_window_tokens;  // --repeat-last-n
  std::optional<uint64_t> seed;
  int max_new_tokens = -1;      // -n
  bool cache_prompt = true;     // --no-cache-prompt
  bool shifts_context = false;  // --context-shift
  int num_kept_tokens = 0;      // --keep; -1 keeps the whole prompt
};

enum class LogFormat : uint8_t { kAuto, kText, kJournal, kJson };  // kAuto is kJournal under systemd, else kText
enum class LogLevel : uint8_t { kOff, kError, kWarning, kInfo, kDebug };

struct LogSettings {
  LogFormat format = LogFormat::kAuto;  // --log-format
  LogLevel level = LogLevel::kInfo;     // -lv, -v, --log-disable
  std::filesystem::path file;           // --log-file: written as well as the standard error
};

struct ServerSettings {
  std::string host = "127.0.0.1";     // a name that ends in .sock is a Unix socket
  int port = 8080;                    // 0 takes any free one
  std::vector<std::string> api_keys;  // with no key here, in a file or in a credential, the API is open
  std::vector<std::string> aliases;   // the first is the model's id in replies
  bool metrics = false;
  bool web_page = true;                              // --no-webui
  std::vector<std::filesystem::path> api_key_files;  // --api-key-file: one key a line
  std::string api_prefix;                            // --api-prefix: empty, or "/name" with no slash at the end
  std::filesystem::path tls_certificate_file;        // --ssl-cert-file
  std::filesystem::path tls_key_file;                // --ssl-key-file
  std::vector<std::string> cors_origins;             // --cors-origins; none sends no CORS header, and "*" allows any
  int transfer_seconds = 3600;                       // -to: to read a body, or for a write to be taken
  int idle_seconds = 120;                            // --idle-timeout: until a request's header is complete
  int drain_seconds = 60;                            // --drain-timeout: for running requests after SIGTERM
  int stall_seconds = 0;                             // --stall-timeout: of one step, until /health fails; 0 chooses
  int max_connections = 8192;                        // --max-connections
  size_t max_body_bytes = size_t{32} << 20U;         // --max-body-size
  int num_http_threads = 0;                          // --threads-http; 0 chooses
  bool embeddings = false;                           // --embeddings
  bool reranking = false;                            // --reranking
  int embedding_norm = 2;                            // --embd-normalize
  bool lists_slots = true;                           // --no-slots
  std::filesystem::path slot_folder;                 // --slot-save-path
  bool applies_adapters = true;                      // --lora-init-without-apply
  ChatSettings chat;
  RequestDefaults defaults;
  LogSettings log;
  std::vector<std::string> notes;  // one for each flag that was accepted and means nothing here, to be logged
};

}  // namespace outrider::config
