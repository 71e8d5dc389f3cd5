#include "engine/quantize/quantize_model.h"

#include <algorithm>

#include "engine/formats/gguf_model.h"
#include "engine/formats/output_file.h"
#include "engine/formats/printable.h"
#include "kernels/host/thread_pool.h"
#include "kernels/reference/dequantize.h"
#include "kernels/tools/quantize.h"

namespace outrider::engine {
namespace {

constexpr int64_t kTaskValues = 1 << 15;  // whole blocks of every type
constexpr int64_t kSlabTasksPerThread = 32;

void refuse_own_source(const ModelFile& source, const std::filesystem::path& path) {
  std::error_code absent;
  const int64_t num_parts = source.metadata().integer("split.count").value_or(1);
  for (int64_t index = 0; index < std::max<int64_t>(num_parts, 1); ++index) {
    std::string part = source.path();
    if (index > 0) {
      const std::string suffix = gguf_part_suffix(index, num_parts);
      part.replace(part.size() - suffix.size(), suffix.size(), suffix);
    }
    if (std::filesystem::equivalent(part, path, absent)) {
      throw std::runtime_error("cannot write " + path.string() + ": it is the source; choose another name");
    }
  }
}

// No block straddles two rows, so a tensor is just a run of values.
void convert_tensor(const PlannedTensor& tensor, const std::byte* stored, kernels::ThreadPool& pool, OutputFile& file) {
  const DType from = tensor.source.type;
  const DType to = tensor.target.type;
  int64_t num_values = 1;
  for (const int64_t dim : tensor.source.dims) num_values *= dim;
  const int64_t slab_values = kTaskValues * kSlabTasksPerThread * pool.num_threads();
  std::vector<std::byte> slab;
  for (int64_t begin = 0; begin < num_values; begin += slab_values) {
    const int64_t length = std::min(slab_values, num_values - begin);
    slab.resize(dtype_bytes(to, length));
    pool.for_each(static_cast<int>((length + kTaskValues - 1) / kTaskValues), [&](int task) {
      const int64_t first = task * kTaskValues;
      std::vector<float> values(std::min(kTaskValues, length - first));
      kernels::dequantize(from, stored + dtype_bytes(from, begin + first), values);
      if (!kernels::can_hold(to, values)) {
        throw ModelError("tensor " + printable(tensor.source.name) +
                         " has a value that is not finite, or too large for " + std::string(dtype_info(to).name));
      }
      kernels::quantize(to, values, &slab[dtype_bytes(to, first)]);
    });
    file.write(slab);
  }
}

}  // namespace

void quantize_model(const ModelFile& source, QuantizeJob job) {
  constexpr int64_t kQuantizationVersion = 2;  // of the blocks' layouts
  refuse_own_source(source, job.path);
  job.keys["general.file_type"] = encode_gguf_value(static_cast<int64_t>(job.file_type));
  job.keys["general.quantization_version"] = encode_gguf_value(kQuantizationVersion);
  std::vector<TensorInfo> targets;
  uint64_t data_bytes = 0;
  for (const PlannedTensor& tensor : job.tensors) {
    targets.push_back(tensor.target);
    data_bytes += tensor.target.num_bytes + gguf_padding(tensor.target.num_bytes).size();
  }
  const std::string header = encode_gguf_header(job.keys, targets);

  OutputFile file(job.path, kGgufMagic, header.size() + data_bytes);
  file.write(header);
  kernels::ThreadPool pool(job.num_threads);
  for (size_t index = 0; index < job.tensors.size(); ++index) {
    const PlannedTensor& tensor = job.tensors[index];
    job.on_tensor(index);
    const TensorData stored = source.read(tensor.source);
    if (tensor.source.type == tensor.target.type) {
      file.write(stored.bytes.first(tensor.target.num_bytes));
    } else {
      convert_tensor(tensor, stored.bytes.data(), pool, file);
    }
    file.write(gguf_padding(tensor.target.num_bytes));
  }
  file.commit();
}

}  // namespace outrider::engine
