// The type that each tensor of a model gets.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "engine/formats/model_file.h"
#include "engine/quantize/mixes.h"

namespace outrider::engine {

struct TypeOverride {
  std::string pattern;  // a regular expression, searched for in a tensor's name
  DType type = DType::kF32;
};

struct QuantizeOptions {
  Mix mix;
  bool is_pure = false;  // every matrix gets the mix's usual type
  bool leaves_head = false;
  bool allows_requantizing = false;
  std::optional<DType> head_type;
  std::optional<DType> embedding_type;
  std::vector<TypeOverride> overrides;  // the first that matches counts
};

struct PlannedTensor {
  TensorInfo source;
  TensorInfo target;
  bool has_fallen_back = false;  // its rows are not whole blocks of the type that was wanted
};

// In the order of the file to write, layer by layer. Reads no weights. Throws ModelError.
std::vector<PlannedTensor> plan_tensor_types(const ModelFile& file, const QuantizeOptions& options);

}  // namespace outrider::engine
