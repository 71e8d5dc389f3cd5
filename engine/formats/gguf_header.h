// The header of one GGUF file.
#pragma once

#include <cstdint>
#include <vector>

#include "engine/formats/input_file.h"
#include "engine/formats/metadata.h"
#include "engine/formats/model_file.h"

namespace outrider::engine {

// The integers of a draft's d2t are shown as F32, which holds every token id exactly.
enum class Storage : uint8_t { kAsDescribed, kI32, kI64 };

struct GgufTensor {
  TensorInfo info;
  uint64_t offset = 0;  // from the start of the data section
  Storage storage = Storage::kAsDescribed;

  [[nodiscard]] size_t stored_bytes() const { return storage == Storage::kI64 ? 2 * info.num_bytes : info.num_bytes; }
};

// Where a key's type and value lie in the file.
struct GgufKey {
  std::string name;
  uint64_t offset = 0;
  size_t num_bytes = 0;
};

struct GgufHeader {
  Metadata metadata;
  std::vector<GgufTensor> tensors;
  uint64_t data_offset = 0;
  std::vector<GgufKey> keys;
};

// Trusts no count or offset: time and memory stay bounded whatever the file claims. Throws ModelError.
GgufHeader read_gguf_header(const InputFile& file);

}  // namespace outrider::engine
