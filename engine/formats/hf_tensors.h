// A Hugging Face checkpoint's tensors, with the names, order and values that a GGUF conversion gives them.
#pragma once

#include "engine/formats/hf_config.h"
#include "engine/formats/indexed_model.h"
#include "engine/formats/safetensors.h"

namespace outrider::engine {

// Leaves out vision towers and draft heads. Any other unknown tensor is a ModelError, since the model would compute
// something else without it.
void add_hf_tensors(const HfConfig& config, const StoredTensors& stored, IndexedModel& model);

}  // namespace outrider::engine
