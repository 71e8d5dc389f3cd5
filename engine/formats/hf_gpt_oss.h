// gpt-oss stores its experts in ways of its own: gate and up interleaved, and transposed or as MXFP4 blocks.
#pragma once

#include <string_view>

#include "engine/formats/indexed_model.h"
#include "engine/formats/safetensors.h"

namespace outrider::engine {

// Adds the GGUF tensors of `tensor`, whose name ends with "mlp.experts.<name>". `block` is as "blk.3.". Throws
// ModelError.
void add_gpt_oss_experts(const StoredTensors& stored, const StoredTensor& tensor, std::string_view name,
                         const std::string& block, IndexedModel& model);

}  // namespace outrider::engine
