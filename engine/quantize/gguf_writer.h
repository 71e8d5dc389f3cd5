// The bytes of a GGUF header.
#pragma once

#include <cstddef>
#include <map>
#include <span>
#include <string>

#include "engine/formats/model_file.h"

namespace outrider::engine {

inline constexpr std::string_view kGgufMagic = "GGUF";

// By name, the type and the value of each key as a file holds them.
using EncodedKeys = std::map<std::string, std::string>;

// In the types that converters use: 32 bits for every number, and lists of whole numbers signed.
std::string encode_gguf_value(const Metadata::Value& value);

// What follows the header or a tensor of this size, up to the default alignment.
std::string gguf_padding(size_t num_bytes);

// With its padding. The tensors' data follow in this order, each with its own.
std::string encode_gguf_header(const EncodedKeys& keys, std::span<const TensorInfo> tensors);

}  // namespace outrider::engine
