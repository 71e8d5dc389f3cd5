// The parts of AdapterSet that deal with the tensors' values.
#include <algorithm>
#include <cmath>

#include "engine/adapters/adapter_set.h"
#include "engine/formats/input_file.h"
#include "engine/memory/buffer.h"
#include "kernels/reference/dequantize.h"

namespace outrider::engine {
namespace {

// Offsets from the start of a stack.
struct StackLayout {
  StackLayout(const AdapterStack& stack, DType type) {
    constexpr size_t kAlignment = 256;
    const auto rows_bytes = [&](int width) {
      const int64_t num_rows = int64_t{stack.num_experts} * stack.num_groups() * kernels::kGroupRanks;
      return round_up(dtype_bytes(type, num_rows * kernels::padded_width(width)), kAlignment);
    };
    a = round_up(stack.num_groups() * sizeof(kernels::RankGroup), kAlignment);
    b = a + rows_bytes(stack.num_inputs);
    num_bytes = b + rows_bytes(stack.num_outputs);
  }

  size_t a = 0;
  size_t b = 0;
  size_t num_bytes = 0;
};

// Where one of a pair's tensors goes: to `rank` rows of each expert.
struct RankRows {
  std::byte* first = nullptr;
  DType type = DType::kF32;
  int width = 0;
  int rank = 0;
  int num_experts = 0;
  int num_stacked_ranks = 0;

  void set(int expert, int row, int column, float value) const {
    const size_t index =
        (static_cast<size_t>(expert) * num_stacked_ranks + row) * kernels::padded_width(width) + column;
    if (type == DType::kF32) {
      reinterpret_cast<float*>(first)[index] = value;
    } else {
      reinterpret_cast<uint16_t*>(first)[index] = kernels::float_to_f16(value);
    }
  }
};

// A trained B is often too small for FP16, so values are divided by a power of two that brings the largest near 1. That
// divisor is returned. If the tensor is transposed, its rows from `first_row` on become the columns.
double copy_rank_rows(const ModelFile& file, const TensorInfo& tensor, bool is_transposed, int first_row,
                      const RankRows& rows) {
  const TensorData data = file.read(tensor);
  std::vector<float> values(count_values(tensor) / rows.num_experts);
  const auto read_expert = [&](int expert) {
    kernels::dequantize(tensor.type, data.bytes.data() + tensor.num_bytes / rows.num_experts * expert, values);
  };
  float largest = 0;
  for (int expert = 0; expert < rows.num_experts; ++expert) {
    read_expert(expert);
    for (const float value : values) {
      if (!std::isfinite(value))
        throw ModelError("tensor " + printable(tensor.name) + " has a value that is not finite");
      largest = std::max(largest, std::abs(value));
    }
  }
  const double divisor = largest > 0 ? std::ldexp(1.0, std::ilogb(largest)) : 1;
  for (int expert = 0; expert < rows.num_experts; ++expert) {
    read_expert(expert);
    for (int row = 0; row < rows.rank; ++row) {
      for (int column = 0; column < rows.width; ++column) {
        const size_t index = is_transposed ? static_cast<size_t>(first_row + column) * rows.rank + row
                                           : static_cast<size_t>(row) * rows.width + column;
        rows.set(expert, row, column, static_cast<float>(values[index] / divisor));
      }
    }
  }
  return divisor;
}

// `staged` is zeroed.
void write_stack(const AdapterStack& stack, std::span<const AdapterFile> files, DType type, std::byte* staged) {
  const StackLayout layout(stack, type);
  int first_rank = 0;
  for (const AdapterPair& pair : stack.pairs) {
    const AdapterFile& file = files[pair.adapter];
    const auto rows_at = [&](size_t offset, int width) -> RankRows {
      return {staged + offset + dtype_bytes(type, int64_t{first_rank} * kernels::padded_width(width)),
              type,
              width,
              pair.rank,
              stack.num_experts,
              stack.num_groups() * kernels::kGroupRanks};
    };
    double factor = pair.factor;
    naming_adapter(file.contents->path(), [&] {
      factor *= copy_rank_rows(*file.contents, *pair.a, stack.is_table && file.has_rows_for_tokens, 0,
                               rows_at(layout.a, stack.num_inputs));
      factor *= copy_rank_rows(*file.contents, *pair.b, /*is_transposed=*/true, stack.first_row,
                               rows_at(layout.b, stack.num_outputs));
      if (!std::isfinite(static_cast<float>(factor))) {
        throw ModelError("tensor " + printable(pair.a->name) + " and its partner are too large for FP32");
      }
    });
    auto* groups = reinterpret_cast<kernels::RankGroup*>(staged);
    for (const int end = first_rank + pair.rank; first_rank < end; first_rank += kernels::kGroupRanks) {
      groups[first_rank / kernels::kGroupRanks] = {pair.adapter, static_cast<float>(factor)};
    }
  }
}

}  // namespace

size_t AdapterSet::device_bytes(MatrixId id, DType type) const {
  size_t num_bytes = 0;
  if (!stacks_.contains(id)) return 0;
  for (const AdapterStack& stack : stacks_.at(id)) num_bytes += StackLayout(stack, type).num_bytes;
  return num_bytes;
}

size_t AdapterSet::source_bytes(MatrixId id, DType type) const {
  size_t most = 0;
  if (!stacks_.contains(id)) return 0;
  for (const AdapterStack& stack : stacks_.at(id)) {
    for (const AdapterPair& pair : stack.pairs) {
      for (const TensorInfo* tensor : {pair.a, pair.b}) {
        most = std::max(most, StackLayout(stack, type).num_bytes + tensor->num_bytes + tensor->num_scratch_bytes +
                                  dtype_bytes(DType::kF32, count_values(*tensor) / stack.num_experts));
      }
    }
  }
  return most;
}

LoadedAdapters AdapterSet::load(MatrixId id, kernels::Backend& backend, std::byte* storage) const {
  LoadedAdapters loaded;
  for (size_t i = 0; stacks_.contains(id) && i <= kTable; ++i) {
    const AdapterStack& stack = stacks_.at(id)[i];
    if (stack.pairs.empty()) continue;
    const StackLayout layout(stack, backend.activation_type());
    const TensorBuffer staged(layout.num_bytes);
    write_stack(stack, files_, backend.activation_type(), staged.start);
    backend.upload(storage, staged.data.bytes);
    (i == kTable ? loaded.table.parts[0] : loaded.product.parts.at(i)) = {
        stack.num_groups(), reinterpret_cast<const kernels::RankGroup*>(storage), storage + layout.a,
        storage + layout.b};
    storage += layout.num_bytes;
  }
  return loaded;
}

}  // namespace outrider::engine
