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

}  // namespace outrider::engine
