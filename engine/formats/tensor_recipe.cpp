#include "engine/formats/tensor_recipe.h"

#include <algorithm>
#include <cstring>
#include <utility>

#include "kernels/reference/dequantize.h"

namespace outrider::engine {
namespace {

TensorData stack(const std::vector<StoredTensor>& sources) {
  if (sources.size() == 1) return sources.front().map();
  const TensorBuffer buffer(sources.size() * sources.front().num_bytes);
  std::byte* out = buffer.start;
  for (const StoredTensor& source : sources) out = std::ranges::copy(source.map().bytes, out).out;
  return buffer.data;
}

TensorData select(const TensorData& input, const TensorInfo& stored, const Selection& selection) {
  size_t slice_bytes = dtype_bytes(stored.type, selection.slice_size);
  for (size_t axis = 0; axis < selection.axis; ++axis) slice_bytes *= stored.dims[axis];
  const size_t period_bytes = slice_bytes * selection.num_slices;

  const TensorBuffer buffer(input.bytes.size() / selection.num_slices * selection.num_kept);
  std::byte* out = buffer.start;
  for (size_t period = 0; period < input.bytes.size(); period += period_bytes) {
    for (int64_t place = 0; place < selection.num_kept; ++place, out += slice_bytes) {
      std::memcpy(out, &input.bytes[period + selection.source_of(place) * slice_bytes], slice_bytes);
    }
  }
  return buffer.data;
}

TensorData widen(const TensorData& input, DType type, float (*to_f32)(float)) {
  const size_t num_values = input.bytes.size() / dtype_bytes(type, 1);
  const TensorBuffer buffer(num_values * sizeof(float));
  const std::span values(reinterpret_cast<float*>(buffer.start), num_values);
  kernels::dequantize(type, input.bytes.data(), values);
  std::ranges::transform(values, values.begin(), to_f32);
  return buffer.data;
}

TensorInfo describe_stack(const std::vector<StoredTensor>& sources) {
  TensorInfo stacked = sources.front().describe();
  for (const StoredTensor& source : sources) {
    const TensorInfo info = source.describe();
    if (info.type != stacked.type || info.dims != stacked.dims) {
      throw ModelError("tensors " + printable(stacked.name) + " and " + printable(info.name) +
                       " differ in type or shape");
    }
  }
  // Padding lets a selection name an axis of size one.
  stacked.dims.push_back(std::ssize(sources));
  stacked.dims.push_back(1);
  return stacked;
}

}  // namespace

void add_recipe(std::string name, TensorRecipe recipe, IndexedModel& model) {
  const TensorInfo stored = describe_stack(recipe.sources);
  std::vector<int64_t> dims = stored.dims;
  if (const auto& selection = recipe.selection) {
    const int64_t expected = selection->num_slices * selection->slice_size;
    if (dims.at(selection->axis) != expected) {
      throw ModelError("tensor " + printable(stored.name) + " has a dimension of " +
                       std::to_string(dims[selection->axis]) + " where config.json implies " +
                       std::to_string(expected));
    }
    dims[selection->axis] = selection->num_kept * selection->slice_size;
  }
  TensorInfo info = describe_tensor(std::move(name), recipe.to_f32 != nullptr ? DType::kF32 : stored.type, dims);
  const size_t source_bytes = recipe.sources.front().num_bytes;
  if (recipe.sources.size() > 1) info.num_scratch_bytes = source_bytes;
  if (recipe.selection || recipe.to_f32 != nullptr) info.num_scratch_bytes += recipe.sources.size() * source_bytes;
  model.add_tensor(std::move(info), [stored, recipe = std::move(recipe)] {
    TensorData data = stack(recipe.sources);
    if (recipe.selection) data = select(data, stored, *recipe.selection);
    return recipe.to_f32 != nullptr ? widen(data, stored.type, recipe.to_f32) : data;
  });
}

}  // namespace outrider::engine
