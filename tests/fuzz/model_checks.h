// What loading does with a file once it has been opened.
#pragma once

#include <tuple>

#include "engine/models/description.h"
#include "engine/text/tokenizer.h"
#include "tests/fuzz/fuzz.h"

namespace outrider::fuzz {

// A bad model is no finding, and must not keep the next step from being tried.
template <typename Step>
void try_model_step(Step step) {
  try {
    step();
  } catch (const engine::ModelError&) {
  }
}

inline void use_tokenizer(const engine::Metadata& metadata, std::string_view text) {
  const engine::Tokenizer tokenizer(metadata);
  const std::vector<TokenId> tokens = tokenizer.encode(text, {.add_special = true});
  for (const auto& list : {tokens, tokenizer.end_tokens()}) {
    for (const TokenId token : list) require(token >= 0 && token < tokenizer.vocab_size(), "ids are in the vocabulary");
  }
  std::ignore = tokenizer.decode(tokens);
}

template <typename Path>
void use_model(const Path& path) {
  try_model_step([&] {
    const auto file = engine::open_model_file(path);
    try_model_step([&] { engine::describe_model(*file); });
    try_model_step([&] { use_tokenizer(file->metadata(), "ab <s> é\xFF"); });
    for (const engine::TensorInfo& tensor : file->tensors()) {
      const engine::TensorData data = file->read(tensor);
      require(data.bytes.size() == tensor.num_bytes, "a tensor has the size that its header gives");
      if (data.bytes.empty()) continue;
      [[maybe_unused]] const volatile std::byte last = data.bytes.back();  // faults if it lies past the file
    }
  });
}

}  // namespace outrider::fuzz
