// A Hugging Face config.json, as the keys that a GGUF file would hold.
#pragma once

#include <filesystem>
#include <string>
#include <utility>
#include <vector>

#include "engine/formats/metadata.h"

namespace outrider::engine {

struct HfConfig {
  Metadata metadata;

  // What converting the tensors needs.
  std::string architecture;  // GGUF's name
  int vocab_size = 0;
  int num_layers = 0;
  int num_heads = 0;
  int num_kv_heads = 0;
  int head_dim = 0;
  int num_experts = 0;
  int expert_width = 0;
  int num_delta_key_heads = 0;  // zero without DeltaNet layers
  int num_delta_value_heads = 0;
  int delta_head_dim = 0;
  bool needs_own_head = false;    // the config says that the embedding does not double as the output head
  bool has_mtp_head = false;      // only the tensors can tell
  std::vector<float> rope_freqs;  // Llama 3's or Gemma's divisors of the frequencies; otherwise empty

  [[nodiscard]] bool is_hybrid() const { return num_delta_key_heads > 0; }
  // `key` is without the architecture's prefix.
  void set(const std::string& key, Metadata::Value value) { metadata.set(architecture + "." + key, std::move(value)); }
  void set_experts(int count, int num_used, int width);
};

// Takes the spellings of transformers 4 and 5. Throws ModelError, without the file's name, for whatever the engine
// would compute differently from transformers.
HfConfig read_hf_config(const std::filesystem::path& path);

}  // namespace outrider::engine
