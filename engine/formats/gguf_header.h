// The header of one GGUF file.
#pragma once

#include <cstdint>
#include <vector>

#include "engine/formats/input_file.h"
#include "engine/formats/metadata.h"
#include "engine/formats/model_file.h"
#include "engine/formats/q5_0.h"

namespace outrider::engine {

// Types that no backend reads are shown as another: Q5_0 as Q8_0, and the integers of a draft's d2t as F32, which holds
// every token id exactly.
enum class Storage : uint8_t { kAsDescribed, kQ5_0, kI32, kI64 };

struct GgufTensor {
  TensorInfo info;
  uint64_t offset = 0;  // from the start of the data section
  Storage storage = Storage::kAsDescribed;

  [[nodiscard]] size_t stored_bytes() const {
    if (storage == Storage::kQ5_0) return q5_0_bytes(info.num_bytes);
    return storage == Storage::kI64 ? 2 * info.num_bytes : info.num_bytes;
  }
};

struct GgufHeader {
  Metadata metadata;
  std::vector<GgufTensor> tensors;
  uint64_t data_offset = 0;
};

// Trusts no count or offset: time and memory stay bounded whatever the file claims. Throws ModelError.
GgufHeader read_gguf_header(const InputFile& file);

}  // namespace outrider::engine
