// A Hugging Face checkpoint's tensors, with the names, order and values that a GGUF conversion gives them.
#pragma once

#include "engine/formats/hf_config.h"
#include "engine/formats/indexed_model.h"
#include "engine/formats/safetensors.h"

namespace outrider::engine {

// Counts Qwen3.5's MTP head as a block, if the folder holds it.
void declare_mtp_head(const StoredTensors& stored, HfConfig& config);

// Leaves out vision and audio towers and undeclared MTP heads. Any other unknown tensor is a ModelError, since the
// model would compute something else without it.
void add_hf_tensors(const HfConfig& config, const StoredTensors& stored, IndexedModel& model);

}  // namespace outrider::engine
