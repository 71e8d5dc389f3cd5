// The keys of a file that other programs will read too.
#pragma once

#include <string>
#include <vector>

#include "engine/quantize/gguf_writer.h"

namespace outrider::engine {

struct PortableKeys {
  EncodedKeys keys;
  std::vector<std::string> warnings;  // where llama.cpp will read them differently
};

// A GGUF file's keys are kept byte for byte. A folder's get what llama.cpp needs besides, and keep our own, which
// say more about the tokenizer than GGUF's can. Throws ModelError.
PortableKeys portable_keys(const ModelFile& file);

}  // namespace outrider::engine
