// Each family describes one layer at a time. To add one, write its file and list it in description.cpp.
#pragma once

#include "engine/models/header_reader.h"

namespace outrider::engine {

LayerDescription describe_llama_layer(HeaderReader& header, int layer);
LayerDescription describe_qwen2_layer(HeaderReader& header, int layer);
LayerDescription describe_qwen3_layer(HeaderReader& header, int layer);
LayerDescription describe_qwen3moe_layer(HeaderReader& header, int layer);
LayerDescription describe_qwen35_layer(HeaderReader& header, int layer);
LayerDescription describe_qwen35moe_layer(HeaderReader& header, int layer);
LayerDescription describe_gpt_oss_layer(HeaderReader& header, int layer);
LayerDescription describe_gemma4_layer(HeaderReader& header, int layer);
void describe_gemma4_trunk(HeaderReader& header, int num_layers);
// A layer without keys and values. It reads the last cache of its kind in `owner`, which for a draft is the target.
LayerDescription describe_gemma4_reading_layer(HeaderReader& header, int layer, const ModelDescription& owner);

}  // namespace outrider::engine
