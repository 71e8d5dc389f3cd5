#include "config/engine_flags.h"

#include <algorithm>
#include <memory>

#include "config/flag_groups.h"

namespace outrider::config {
namespace {

using Value = const FlagValue&;

void add_model_flags(FlagSet& flags, EngineSettings& settings) {
  flags.begin_section("Model");
  flags.add({.names = "-m --model",
             .value_name = "PATH",
             .variables = "LLAMA_ARG_MODEL",
             .help = "A GGUF file, or a Hugging Face folder of safetensors",
             .store = [&](Value value) { settings.model_path = value.path(); },
             .rival = "--hf-repo"});
  flags.add({.names = "-hf -hfr --hf-repo",
             .value_name = "OWNER/REPO[:QUANT]",
             .variables = "LLAMA_ARG_HF_REPO",
             .help = "Download the model from Hugging Face",
             .store = [&](Value value) { settings.hub_model = value.text(); },
             .rival = "--model"});

  const auto file = std::make_shared<std::optional<FlagValue>>();
  flags.add({"-hff --hf-file", "FILE", "LLAMA_ARG_HF_FILE", "The file of that repository, in place of QUANT",
             [file](Value value) { *file = value; }});
  flags.on_finish([&flags, &settings, file] {
    if (!*file || (*file)->text().empty()) return;
    if (settings.hub_model.empty()) return flags.ignore(**file, "there is no -hf");
    settings.hub_model = settings.hub_model.substr(0, settings.hub_model.find(':')) + ":" + (*file)->text();
  });

  // Downloads are configured through huggingface_hub's variables.
  const auto store_token = [&flags](Value value) {
    flags.export_variable("HF_TOKEN", value.text());
    flags.export_variable("HF_HUB_DISABLE_IMPLICIT_TOKEN", "0");
  };
  flags.add({"-hft --hf-token", "TOKEN", "", "The Hugging Face token (default: HF_TOKEN)", store_token}).is_secret =
      true;
  flags.add({"--offline", "", "LLAMA_ARG_OFFLINE LLAMA_OFFLINE", "Take -hf from the cache, without the network",
             [&flags](Value) { flags.export_variable("HF_HUB_OFFLINE", "1"); }});
}

// Our pool is never divided among slots, so this flag can only give its size.
void add_slot_context_flag(FlagSet& flags, EngineSettings& settings) {
  constexpr int kAutomaticSlots = 4;  // llama-server's
  const auto given = std::make_shared<std::optional<FlagValue>>();
  flags.add({"--kv-unified-per-slot", "N", "LLAMA_ARG_KV_UNIFIED_PER_SLOT",
             "Without -c, the pool holds this many tokens for each of -np", [given](Value value) { *given = value; }});
  flags.on_finish([&flags, &settings, given] {
    if (!*given) return;
    const int num_slots = settings.max_sequences > 0 ? settings.max_sequences : kAutomaticSlots;
    const int slot_tokens = (*given)->integer(0, kMaxCount / num_slots);
    if (settings.context_tokens > 0) return flags.ignore(**given, "any sequence may use all of -c");
    settings.context_tokens = slot_tokens * num_slots;
  });
}

// Where -1 is allowed, that is llama-server's way to say "automatic", which the settings spell 0.
void add_size_flags(FlagSet& flags, EngineSettings& settings) {
  constexpr int kMaxThreads = 4096;
  flags.begin_section("Sizes");
  flags.add({"-c --ctx-size", "N", "LLAMA_ARG_CTX_SIZE",
             "Tokens in the pool that all sequences share (default and 0: the model's length, or what fits)",
             [&](Value value) { settings.context_tokens = value.integer(0); }});
  flags.add({"-np --parallel", "N", "LLAMA_ARG_N_PARALLEL",
             "Sequences that run at once; the rest queue (default and -1: automatic)",
             [&](Value value) { settings.max_sequences = std::max(0, value.integer(-1)); }});
  add_slot_context_flag(flags, settings);
  flags.add({"--max-queue", "N", "OUTRIDER_ARG_MAX_QUEUE", "Sequences that may wait beyond those (default 2048)",
             [&](Value value) { settings.max_queued = value.integer(0, 1 << 24); }});
  flags.add({"-t --threads", "N", "LLAMA_ARG_THREADS", "CPU threads (default and -1: one a physical core)",
             [&](Value value) { settings.num_threads = std::max(0, value.integer(-1, kMaxThreads)); }});
  flags.add({"-b --batch-size", "N", "LLAMA_ARG_BATCH", "Most tokens in a step (default: automatic)",
             [&](Value value) { settings.batch_tokens = value.integer(0); }});
  flags.add({"-ub --ubatch-size", "N", "LLAMA_ARG_UBATCH", "The same; the lower one holds",
             [&](Value value) { settings.micro_batch_tokens = value.integer(0); }});
  flags.add({"-fa --flash-attn", "[on|off|auto]", "LLAMA_ARG_FLASH_ATTN", "No effect: attention is always fused",
             [&flags](Value value) {
               if (!value.text().empty()) static_cast<void>(value.on_off_or_auto());
               flags.ignore(value, "attention is always fused");
             }});
}

size_t read_positive_size(Value value) {
  if (value.num_bytes() == 0) value.expect("a size above 0");
  return value.num_bytes();
}

std::string read_pool(Value value) {
  constexpr std::string_view kGpuPrefix = "cuda:";
  std::string pool = value.word();
  if (pool == "host" || pool == "unified") return pool;
  if (pool.starts_with(kGpuPrefix)) {
    const int index = value.with_text(pool.substr(kGpuPrefix.size())).try_integer().value_or(-1);
    if (index >= 0 && index <= kMaxGpuIndex) return std::string(kGpuPrefix) + std::to_string(index);
  }
  value.expect("the pool host, unified or cuda:N");
}

// A later limit for a pool replaces an earlier one, so that a flag can raise what a file set.
void store_memory_limits(Value list, std::vector<MemoryLimit>& limits) {
  if (list.items().empty()) list.expect("[POOL=]SIZE");
  const auto lacks_pool = [](Value item) { return item.text().find('=') == std::string::npos; };
  if (list.items().size() > 1 && std::ranges::any_of(list.items(), lacks_pool)) {
    list.refuse("is ambiguous: write 1.5G with a point, and POOL=SIZE for each item of a list");
  }
  for (Value item : list.items()) {
    const size_t equals = item.text().find('=');
    MemoryLimit limit;
    if (equals != std::string::npos) limit.pool = read_pool(item.with_text(item.text().substr(0, equals)));
    limit.num_bytes =
        read_positive_size(item.with_text(item.text().substr(equals == std::string::npos ? 0 : equals + 1)));
    std::erase_if(limits, [&](const MemoryLimit& earlier) { return earlier.pool == limit.pool; });
    limits.push_back(std::move(limit));
  }
}

AssumedDevice read_assumed_device(Value value) {
  const std::string text = value.word();
  const bool is_unified = text.starts_with("unified:");
  if (!is_unified && !text.starts_with("discrete:")) value.expect("unified:SIZE or discrete:SIZE");
  return {is_unified, read_positive_size(value.with_text(text.substr(text.find(':') + 1)))};
}

void add_memory_flags(FlagSet& flags, MemorySettings& settings) {
  flags.begin_section("Memory");
  flags.add({.names = "--memory-limit",
             .value_name = "[POOL=]SIZE",
             .variables = "OUTRIDER_ARG_MEMORY_LIMIT",
             .help = "Lower the budget of host, cuda:N or unified, or of every pool; such as 24G",
             .store = [&](Value value) { store_memory_limits(value, settings.limits); },
             .adds_up = true});
  flags.add({"--assume-device", "KIND:SIZE", "OUTRIDER_ARG_ASSUME_DEVICE",
             "Plan for a unified or discrete GPU of this size, such as unified:120G",
             [&](Value value) { settings.assumed_device = read_assumed_device(value); }});
  flags.add({"-fit --fit", "[on|off]", "LLAMA_ARG_FIT", "Shrink what is left to its default until it fits (default on)",
             [&](Value value) { settings.fit = value.is_on(); }});
  flags.add({"-ctxcp --ctx-checkpoints --swa-checkpoints", "N", "LLAMA_ARG_CTX_CHECKPOINTS LLAMA_ARG_SWA_CHECKPOINTS",
             "Most recurrent states or attention windows saved for each of -np (default: automatic)",
             [&](Value value) { settings.snapshots_per_sequence = value.integer(0); }});
  flags.add({"-cram --cache-ram", "MiB", "LLAMA_ARG_CACHE_RAM",
             "Most memory for those states; -1 for no limit, 0 for automatic", [&](Value value) {
               const size_t num_bytes = value.try_integer() == -1 ? SIZE_MAX : value.num_bytes(kMebibyte);
               // In llama-server, 0 turns off a second cache, and slots still reuse their prompts.
               if (num_bytes == 0)
                 return flags.ignore(value, "0 keeps the automatic size; --ctx-checkpoints 0 saves no states");
               settings.max_snapshot_bytes = num_bytes;
             }});
  flags.add({"--system-root", "FOLDER", "OUTRIDER_ARG_SYSTEM_ROOT", "The folder that holds proc/ and sys/ (default /)",
             [&](Value value) {
               if (value.text().empty()) value.expect("a folder");
               settings.system_root = value.path();
             }});
}

}  // namespace

void add_engine_flags(FlagSet& flags, EngineSettings& settings) {
  add_model_flags(flags, settings);
  add_adapter_flags(flags, settings.model.adapters);
  add_size_flags(flags, settings);
  add_attention_flags(flags, settings.model);
  add_placement_flags(flags, settings);
  add_expert_flags(flags, settings.num_cpu_expert_layers);
  add_memory_flags(flags, settings.memory);
  add_draft_flags(flags, settings.draft);
}

}  // namespace outrider::config
