#include "engine/models/weights.h"

#include "kernels/reference/dequantize.h"

namespace outrider::engine {
namespace {

std::unique_ptr<kernels::Matrix> load_diagonal(const kernels::MatrixSpec& spec, float value, kernels::Backend& backend,
                                               std::byte* storage) {
  const size_t width = spec.num_inputs;
  std::vector<float> values(width * width);
  for (size_t i = 0; i < width; ++i) values[i * width + i] = value;
  const kernels::HostRows rows{reinterpret_cast<const std::byte*>(values.data())};
  return backend.load_matrix(spec, {&rows, 1}, storage);
}

std::unique_ptr<kernels::Matrix> load_matrix(const ModelFile& file, const MatrixSource& source,
                                             kernels::Backend& backend, std::byte* storage, bool drops_page_cache) {
  if (source.diagonal) return load_diagonal(source.spec, *source.diagonal, backend, storage);
  std::vector<TensorData> held;
  std::vector<kernels::HostRows> rows;
  const TensorInfo* previous = nullptr;
  for (const TensorRows& part : source.parts) {
    const TensorInfo* tensor = file.find_tensor(part.tensor);
    if (tensor != previous) held.push_back(file.read(*tensor));
    previous = tensor;
    const size_t row_bytes = dtype_bytes(tensor->type, source.spec.num_inputs);
    rows.push_back(
        {held.back().bytes.data() + part.first_row * row_bytes, tensor->num_bytes / source.spec.num_experts});
  }
  std::unique_ptr<kernels::Matrix> matrix = backend.load_matrix(source.spec, rows, storage);
  for (TensorData& data : held) {
    data.owner.reset();
    if (drops_page_cache && data.drop_page_cache) data.drop_page_cache();
  }
  return matrix;
}

}  // namespace

std::vector<float> read_vector(const ModelFile& file, const VectorSource& source) {
  std::vector<float> values(source.num_values, source.fill);
  for (const VectorPiece& piece : source.pieces) {
    const TensorInfo& tensor = *file.find_tensor(piece.tensor);
    const TensorData data = file.read(tensor);
    std::vector<float> stored(count_values(tensor));
    kernels::dequantize(tensor.type, data.bytes.data(), stored);
    for (size_t i = 0; i < stored.size(); ++i) values.at(piece.offset + i * piece.stride) = stored[i];
  }
  if (source.transform) source.transform(values);
  return values;
}

Weights::Weights(const ModelFile& file, const ModelDescription& model, const WeightsLayout& layout,
                 kernels::Backend& backend, Ledger& ledger, const WeightsOptions& options)
    : storage_(backend, ledger, options.target != nullptr ? Purpose::kDrafts : Purpose::kWeights, layout.num_bytes),
      matrices_(model.matrices.size()) {
  for (size_t i = 0; i < model.vectors.size(); ++i) {
    const std::vector<float> values = read_vector(file, model.vectors[i]);
    std::byte* destination = storage_.data() + layout.vector_offsets[i];
    backend.upload(destination, std::as_bytes(std::span(values)));
    vectors_.push_back(reinterpret_cast<const float*>(destination));
  }
  for (const PlacedMatrix& placed : layout.matrices) {
    const auto index = static_cast<size_t>(placed.id);
    matrices_[index] =
        load_matrix(file, model.matrices[index], backend, storage_.data() + placed.offset, options.drops_page_cache);
    adapters_.load(model, placed.id, backend, storage_.data() + placed.offset);
    if (options.on_loaded) options.on_loaded(placed);
  }
  for (size_t i = 0; options.target != nullptr && i < model.matrices.size(); ++i) {
    if (const auto& id = model.matrices[i].borrowed) matrices_[i] = options.target->matrices_[static_cast<size_t>(*id)];
  }
}

}  // namespace outrider::engine
