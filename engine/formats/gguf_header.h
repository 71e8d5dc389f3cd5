// The header of one GGUF file.
#pragma once

#include <cstdint>
#include <vector>

#include "engine/formats/input_file.h"
#include "engine/formats/metadata.h"
#include "engine/formats/model_file.h"
#include "engine/formats/q5_0.h"

namespace outrider::engine {

struct GgufTensor {
  TensorInfo info;
  uint64_t offset = 0;   // from the start of the data section
  bool is_q5_0 = false;  // stored so, while `info` describes it as Q8_0

  [[nodiscard]] size_t stored_bytes() const { return is_q5_0 ? q5_0_bytes(info.num_bytes) : info.num_bytes; }
};

struct GgufHeader {
  Metadata metadata;
  std::vector<GgufTensor> tensors;
  uint64_t data_offset = 0;
};

// Trusts no count or offset: time and memory stay bounded whatever the file claims. Throws ModelError.
GgufHeader read_gguf_header(const InputFile& file);

}  // namespace outrider::engine
