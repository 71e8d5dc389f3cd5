// The parts of config.json that are particular to the families with windowed and full layers.
#pragma once

#include "engine/formats/hf_config.h"
#include "engine/formats/hf_fields.h"

namespace outrider::engine {

// `config` already holds the fields that all families have. Both throw ModelError.
void convert_gemma4_config(const HfFields& fields, HfConfig& config);  // with RoPE
void convert_gpt_oss_config(const HfFields& fields, HfConfig& config);

}  // namespace outrider::engine
