// Writes a model again, with other types.
#pragma once

#include <filesystem>
#include <functional>
#include <span>

#include "engine/quantize/gguf_writer.h"
#include "engine/quantize/tensor_types.h"

namespace outrider::engine {

struct QuantizeJob {
  std::filesystem::path path;  // of the GGUF file to make
  FileType file_type = FileType::kF32;
  EncodedKeys keys;
  std::span<const PlannedTensor> tensors;
  int num_threads = 0;                    // 0 is one for each core; the file is the same for any number
  std::function<void(size_t)> on_tensor;  // with its index, before it is read
};

// It holds one tensor of the source at a time, and a few MiB for each thread. The file appears whole or not at all.
// Throws ModelError for a fault of the source, and std::runtime_error for one of writing.
void quantize_model(const ModelFile& source, QuantizeJob job);

}  // namespace outrider::engine
