// What the tests of both formats share.
#pragma once

#include <cstring>
#include <string>
#include <vector>

#include "engine/formats/model_file.h"

namespace outrider::test {

template <typename... T>
std::string raw(T... values) {
  return (std::string(reinterpret_cast<const char*>(&values), sizeof values) + ...);
}

// Why the model cannot be opened, or "opened".
inline std::string refusal(const std::filesystem::path& path) {
  try {
    engine::open_model_file(path);
    return "opened";
  } catch (const engine::ModelError& error) {
    return error.what();
  }
}

inline const engine::TensorInfo& tensor_of(const engine::ModelFile& model, const std::string& name) {
  if (const engine::TensorInfo* tensor = model.find_tensor(name)) return *tensor;
  throw std::runtime_error("no tensor " + name);
}

inline std::vector<float> floats_of(const engine::ModelFile& model, const std::string& name) {
  const engine::TensorData data = model.read(tensor_of(model, name));
  std::vector<float> values(data.bytes.size() / sizeof(float));
  std::memcpy(values.data(), data.bytes.data(), values.size() * sizeof(float));
  return values;
}

}  // namespace outrider::test
