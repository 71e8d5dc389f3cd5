// A random LoRA adapter for every matrix of a toy model.
#pragma once

#include <string>

#include "tests/engine/toy_model.h"

namespace outrider::testing {

// Returns the adapter's GGUF file, and merges it into the model's weights at this scale.
std::string merge_toy_adapter(ToyModel& model, float scale);

}  // namespace outrider::testing
