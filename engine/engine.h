// The engine as the server sees it. Every method is safe from any thread, and none waits for a step.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <functional>
#include <memory>
#include <numeric>
#include <stdexcept>
#include <string>
#include <vector>

#include "config/engine_settings.h"
#include "engine/request.h"
#include "engine/text/tokenizer.h"
#include "kernels/step.h"

namespace outrider::engine {

// The request cannot be served as it is; nothing was queued.
class RequestError : public std::runtime_error {
 public:
  using std::runtime_error::runtime_error;
};

// As many sequences wait as the settings allow; nothing was queued.
class QueueFull : public std::runtime_error {
 public:
  QueueFull(const std::string& message, int seconds) : std::runtime_error(message), retry_after_seconds(seconds) {}

  int retry_after_seconds;  // 1 or more
};

// The reader's end of one request. Destroying it cancels the request within a step.
class Generation {
 public:
  Generation() = default;
  Generation(const Generation&) = delete;
  Generation& operator=(const Generation&) = delete;
  virtual ~Generation() = default;

  // Everything since the last call, perhaps nothing. A sequence whose output is not taken pauses.
  [[nodiscard]] virtual Output take() = 0;
  // For a reader that has found a stop string by itself: the request finishes with kStopString within a step, unless it
  // ends otherwise first. Tokens that were on their way still come.
  virtual void stop() = 0;
};

struct ModelInfo {
  std::string architecture;
  std::string name;
  std::string file_type;           // "Q4_K_M"
  std::string chat_template;       // empty if the model has none
  std::string tool_chat_template;  // for conversations with tools, if the model has another for them
  std::string device;              // what really runs it: "cuda:0 (NVIDIA H100 80GB HBM3)"
  int vocab_size = 0;
  int width = 0;
  int trained_context_tokens = 0;
  int context_tokens = 0;  // in effect; a prompt must be shorter
  int max_sequences = 0;   // in effect
  int64_t num_parameters = 0;
  size_t file_bytes = 0;
  std::string draft_type;  // as --spec-type spells it; empty without drafting
  int max_drafts = 0;      // for one sequence in one round
  int num_layers = 0;
  int num_gpu_layers = 0;          // in effect
  int num_cpu_expert_layers = 0;   // of those, the ones whose experts are on the CPU
  std::string cpu_fallback_cause;  // why the CPU serves, if -ngl left the choice open; otherwise empty
  bool is_encoder = false;         // it gives embeddings or ranks, and no tokens
  config::Pooling pooling = config::Pooling::kNone;  // in effect
  std::string rerank_template;                       // empty if the model has none
  std::vector<config::AdapterSetting> adapters;
};

struct MemoryUse {
  std::string pool;
  std::string purpose;
  size_t num_bytes = 0;
};

struct PoolStats {
  std::string name;  // "host", "cuda:N" or "unified"
  size_t budget_bytes = 0;
  // What the system says: the process's resident memory, the device's memory in use, or the two together.
  size_t measured_bytes = 0;
};

struct LengthCounts {
  std::array<uint64_t, kernels::kMaxDrafts + 1> counts{};  // by number of tokens

  // How many had this length or more.
  [[nodiscard]] uint64_t num_reaching(int length) const {
    return std::accumulate(counts.begin() + length, counts.end(), uint64_t{0});
  }
  [[nodiscard]] uint64_t num_tokens() const {
    uint64_t sum = 0;
    for (size_t length = 1; length < counts.size(); ++length) sum += length * counts[length];
    return sum;
  }
};

// Each counts once for every sequence in every step that it decodes in, while drafting is on.
struct DraftStats {
  LengthCounts by_length;
  LengthCounts by_accepted;
};

// Totals count from start-up.
struct EngineStats {
  uint64_t num_prompt_tokens = 0;
  uint64_t num_generated_tokens = 0;
  uint64_t num_steps = 0;
  double prompt_seconds = 0;
  double generation_seconds = 0;
  int num_running = 0;
  int num_queued = 0;
  int num_context_tokens_used = 0;
  DraftStats drafts;
  uint64_t num_cached_prompt_tokens = 0;  // reused, and so not among num_prompt_tokens
  uint64_t num_cache_lookups = 0;         // prompts that could have reused a prefix
  uint64_t num_cache_hits = 0;            // and those that did
  uint64_t num_evictions = 0;             // of cached pages and snapshots
  uint64_t num_pauses = 0;                // of sequences that gave up their state, to resume later
  uint64_t num_refusals = 0;              // QueueFull
  uint64_t num_step_runs = 0;             // the sum over steps of their sequences
  int longest_sequence_tokens = 0;
  int num_idle_cached_tokens = 0;   // in pages that only the prefix cache holds
  bool is_short_of_memory = false;  // others have eaten a pool, so nothing is admitted
  // For how long the engine has had work and finished no step; 0 while it is idle, or waits for readers or memory.
  double stalled_seconds = 0;
  std::vector<MemoryUse> memory;           // held now
  std::vector<MemoryUse> reserved_memory;  // the most that the plan allows each
  std::vector<PoolStats> pools;
};

class Slots;  // slots.h

class Engine {
 public:
  Engine() = default;
  Engine(const Engine&) = delete;
  Engine& operator=(const Engine&) = delete;
  virtual ~Engine() = default;  // cancels what is left, and joins the engine's thread

  [[nodiscard]] virtual const ModelInfo& model() const = 0;
  [[nodiscard]] virtual const Tokenizer& tokenizer() const = 0;
  [[nodiscard]] virtual EngineStats stats() const = 0;
  // As in the stats, without asking the system for anything.
  [[nodiscard]] virtual double stalled_seconds() const { return stats().stalled_seconds; }
  // Null for an engine that keeps none.
  [[nodiscard]] virtual Slots* slots() { return nullptr; }

  // `on_output` is called on the engine's thread when take() goes from having nothing to having something, and never
  // after the Generation's destructor has returned. It must only wake the reader. Throws RequestError and
  // QueueFull.
  [[nodiscard]] virtual std::unique_ptr<Generation> submit(Request request, std::function<void()> on_output) = 0;
};

}  // namespace outrider::engine
