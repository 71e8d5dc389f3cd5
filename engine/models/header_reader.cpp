#include "engine/models/header_reader.h"

#include <cmath>
#include <utility>

#include "engine/concat.h"

namespace outrider::engine {
namespace {

std::string shape_text(const std::vector<int64_t>& dims) {
  std::string text;
  for (const int64_t dim : dims) text += (text.empty() ? "[" : ", ") + std::to_string(dim);
  return text + "]";
}

}  // namespace

void HeaderReader::refuse_key(const std::string& key, const std::string& complaint) const {
  throw ModelError("key " + full_key(key) + " " + complaint);
}

int HeaderReader::checked(const std::string& key, std::optional<int64_t> value, Range range) const {
  if (!value) refuse_key(key, "is missing");
  if (*value < range.min || *value > range.max) {
    refuse_key(key, concat("is ", *value, ", but must be from ", range.min, " to ", range.max));
  }
  if (*value % range.multiple_of != 0) {
    refuse_key(key, concat("is ", *value, ", but must be a multiple of ", range.multiple_of));
  }
  return static_cast<int>(*value);
}

int HeaderReader::integer(const std::string& key, Range range, std::optional<int> fallback) const {
  std::optional<int64_t> value = metadata().integer(full_key(key));
  if (!value && fallback) value = *fallback;
  return checked(key, value, range);
}

int HeaderReader::layer_integer(const std::string& key, int layer, Range range, std::optional<int> fallback) const {
  const auto* values = std::get_if<std::vector<int64_t>>(metadata().find(full_key(key)));
  if (values == nullptr) return integer(key, range, fallback);
  if (std::cmp_greater_equal(layer, values->size())) refuse_key(key, concat("has no value for layer ", layer));
  return checked(key, (*values)[layer], range);
}

double HeaderReader::positive_number(const std::string& key, std::optional<double> fallback) const {
  std::optional<double> value = metadata().number(full_key(key));
  if (!value) value = fallback;
  if (!value) refuse_key(key, "is missing");
  if (!std::isfinite(static_cast<float>(*value)) || *value <= 0) {
    refuse_key(key, concat("is ", *value, ", but must be a positive number"));
  }
  return *value;
}

const TensorInfo& HeaderReader::take_tensor(const std::string& name, std::vector<int64_t> dims) {
  const TensorInfo* tensor = file_.find_tensor(name);
  if (tensor == nullptr) throw ModelError("tensor " + name + " is missing");
  while (dims.size() > 1 && dims.back() == 1) dims.pop_back();
  if (tensor->dims != dims) {
    throw ModelError(concat("tensor ", name, " has shape ", shape_text(tensor->dims), ", but the model's keys imply ",
                            shape_text(dims)));
  }
  taken_.insert(name);
  return *tensor;
}

MatrixId HeaderReader::add_matrix(MatrixSource source) {
  model_.matrices.push_back(std::move(source));
  return MatrixId{model_.matrices.size() - 1};
}

VectorId HeaderReader::add_vector(VectorSource source) {
  model_.vectors.push_back(std::move(source));
  return VectorId{model_.vectors.size() - 1};
}

MatrixId HeaderReader::stacked_matrix(const std::vector<NamedRows>& parts, int num_inputs, int num_experts) {
  MatrixSource source{.spec = {.num_inputs = num_inputs, .num_experts = num_experts}};
  for (const NamedRows& part : parts) {
    const TensorInfo& tensor = take_tensor(part.name + ".weight", {num_inputs, part.num_outputs, num_experts});
    source.spec.parts.push_back({tensor.type, part.num_outputs});
    source.parts.push_back({tensor.name});
  }
  return add_matrix(std::move(source));
}

MatrixId HeaderReader::gated_matrix(const std::string& gate, const std::string& up, int num_inputs, int num_outputs,
                                    int num_experts) {
  const MatrixId id = stacked_matrix({{gate, num_outputs}, {up, num_outputs}}, num_inputs, num_experts);
  model_.matrices.back().spec.gated = true;
  return id;
}

MatrixId HeaderReader::fused_gated_matrix(const std::string& name, int num_inputs, int num_outputs, int num_experts) {
  const TensorInfo& tensor = take_tensor(name + ".weight", {num_inputs, int64_t{2} * num_outputs, num_experts});
  MatrixSource source{.spec = {.num_inputs = num_inputs, .num_experts = num_experts, .gated = true}};
  for (const int first_row : {0, num_outputs}) {
    source.spec.parts.push_back({tensor.type, num_outputs});
    source.parts.push_back({tensor.name, first_row});
  }
  return add_matrix(std::move(source));
}

std::optional<VectorId> HeaderReader::bias(const std::vector<NamedRows>& parts) {
  VectorSource source;
  for (const NamedRows& part : parts) {
    const std::string name = part.name + ".bias";
    if (has_tensor(name)) source.pieces.push_back({take_tensor(name, {part.num_outputs}).name, source.num_values});
    source.num_values += part.num_outputs;
  }
  if (source.pieces.empty()) return std::nullopt;
  return add_vector(std::move(source));
}

Linear HeaderReader::linear(const std::vector<NamedRows>& parts, int num_inputs) {
  return {stacked_matrix(parts, num_inputs), bias(parts)};
}

VectorId HeaderReader::vector(const std::string& name, const std::vector<int64_t>& dims) {
  return add_vector({.num_values = count_vector_values(take_tensor(name, dims)), .pieces = {{name}}});
}

int HeaderReader::count_vector_values(const TensorInfo& tensor) {
  constexpr int64_t kMaxValues = 1 << 29;
  if (count_values(tensor) > kMaxValues)
    throw ModelError(concat("tensor ", tensor.name, " has over ", kMaxValues, " values"));
  return static_cast<int>(count_values(tensor));
}

}  // namespace outrider::engine
