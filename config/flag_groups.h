// The parts of add_engine_flags and add_serve_flags, one for each file.
#pragma once

#include <optional>

#include "config/engine_settings.h"
#include "config/flag_set.h"
#include "config/server_settings.h"

namespace outrider::config {

void add_placement_flags(FlagSet& flags, EngineSettings& settings);
void add_expert_flags(FlagSet& flags, int& num_cpu_expert_layers);
void add_attention_flags(FlagSet& flags, ModelSettings& settings);
void add_draft_flags(FlagSet& flags, DraftSettings& settings);
void add_adapter_flags(FlagSet& flags, std::vector<AdapterSetting>& adapters);
void add_chat_flags(FlagSet& flags, ChatSettings& settings);
void add_sampling_flags(FlagSet& flags, RequestDefaults& defaults);
void add_embedding_flags(FlagSet& flags, EngineSettings& engine, ServerSettings& server);
void add_slot_flags(FlagSet& flags, ServerSettings& settings);
void add_ignored_flags(FlagSet& flags);
void add_refused_flags(FlagSet& flags);

inline constexpr int kMaxGpuIndex = 1023;

// A number, "all", or "auto", which is empty.
std::optional<int> read_gpu_layers(const FlagValue& value);

}  // namespace outrider::config
