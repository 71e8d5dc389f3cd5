#include "engine/formats/hf_gpt_oss.h"

#include <algorithm>
#include <cstring>

#include "engine/formats/tensor_recipe.h"

namespace outrider::engine {
namespace {

constexpr int64_t kFp4BlockValues = 32;
constexpr int64_t kFp4CodeBytes = kFp4BlockValues / 2;

// The outputs first, first + stride, ... of a stored tensor make one of GGUF's.
struct OutputComb {
  const char* gguf_name;
  int64_t first;
  int64_t stride;
};

int64_t count_outputs(const StoredTensor& tensor, int64_t num_stored, OutputComb comb) {
  if (num_stored % comb.stride != 0)
    throw ModelError("tensor " + printable(tensor.name) + " has an odd number of outputs");
  return num_stored / comb.stride;
}

// From [expert][input][stored output] to `dims`, in tiles that keep both sides in the cache.
template <size_t kValueBytes>
void transpose_experts(const std::byte* from, std::byte* to, const std::vector<int64_t>& dims, OutputComb comb) {
  constexpr int64_t kTileInputs = 64;
  const int64_t num_inputs = dims[0];
  const int64_t num_outputs = dims[1];
  for (int64_t expert = 0; expert < dims[2]; ++expert) {
    for (int64_t tile = 0; tile < num_inputs; tile += kTileInputs) {
      for (int64_t output = 0; output < num_outputs; ++output) {
        for (int64_t input = tile; input < std::min(tile + kTileInputs, num_inputs); ++input) {
          const int64_t source = ((expert * num_inputs + input) * num_outputs + output) * comb.stride + comb.first;
          const int64_t place = (expert * num_outputs + output) * num_inputs + input;
          std::memcpy(to + place * kValueBytes, from + source * kValueBytes, kValueBytes);
        }
      }
    }
  }
}

void add_transposed(std::string name, const StoredTensor& tensor, OutputComb comb, IndexedModel& model) {
  const DType type = tensor.describe().type;
  if (tensor.dims.size() != 3) throw ModelError("tensor " + printable(tensor.name) + " must have three dimensions");
  const std::vector<int64_t> dims{tensor.dims[1], count_outputs(tensor, tensor.dims[0], comb), tensor.dims[2]};
  TensorInfo info = describe_tensor(std::move(name), type, dims);
  info.num_scratch_bytes = tensor.num_bytes;
  model.add_tensor(std::move(info), [=] {
    const TensorBuffer buffer(tensor.num_bytes / comb.stride);
    const auto transpose = type == DType::kF32 ? transpose_experts<4> : transpose_experts<2>;
    transpose(tensor.map().bytes.data(), buffer.start, dims, comb);
    return buffer.data;
  });
}

// A stored byte holds two neighbours. GGUF's block begins with its scale, and byte j then holds values j and j + 16.
void repack_fp4_block(const std::byte* codes, std::byte scale, std::byte* block) {
  constexpr std::byte kLow{0x0F};
  block[0] = scale;
  for (int64_t i = 0; i < kFp4CodeBytes / 2; ++i) {
    const std::byte early = codes[i];
    const std::byte late = codes[i + kFp4CodeBytes / 2];
    block[1 + 2 * i] = (early & kLow) | late << 4U;
    block[2 + 2 * i] = early >> 4U | (late & ~kLow);
  }
}

// `codes` is [expert][output][block][16] and `scales` is [expert][output][block].
void add_fp4(std::string name, const StoredTensor& codes, const StoredTensor& scales, OutputComb comb,
             IndexedModel& model) {
  const std::vector<int64_t>& dims = scales.dims;
  std::vector<int64_t> code_dims{kFp4CodeBytes};
  code_dims.insert(code_dims.end(), dims.begin(), dims.end());
  const size_t num_blocks = describe_tensor(scales.name, DType::kF32, dims).num_bytes / sizeof(float);
  if (codes.type_name != "U8" || scales.type_name != "U8" || dims.size() != 3 || codes.dims != code_dims ||
      scales.num_bytes != num_blocks || codes.num_bytes != num_blocks * kFp4CodeBytes) {
    throw ModelError("tensors " + printable(codes.name) + " and " + printable(scales.name) +
                     " are not the codes and scales of MXFP4 blocks");
  }
  TensorInfo info = describe_tensor(std::move(name), DType::kMXFP4,
                                    {dims[0] * kFp4BlockValues, count_outputs(codes, dims[1], comb), dims[2]});
  info.num_scratch_bytes = codes.num_bytes + scales.num_bytes;
  const size_t num_bytes = info.num_bytes;
  model.add_tensor(std::move(info), [=] {
    const TensorData code_data = codes.map();
    const TensorData scale_data = scales.map();
    const TensorBuffer buffer(num_bytes);
    std::byte* out = buffer.start;
    for (int64_t row = comb.first; row < dims[1] * dims[2]; row += comb.stride) {
      for (int64_t block = row * dims[0]; block < (row + 1) * dims[0]; ++block, out += 1 + kFp4CodeBytes) {
        repack_fp4_block(&code_data.bytes[block * kFp4CodeBytes], scale_data.bytes[block], out);
      }
    }
    return buffer.data;
  });
}

void add_expert_bias(std::string name, const StoredTensor& tensor, OutputComb comb, IndexedModel& model) {
  const int64_t num_stored = tensor.describe().dims.front();
  const Selection outputs{0, num_stored, 1, count_outputs(tensor, num_stored, comb),
                          [comb](int64_t place) { return comb.first + place * comb.stride; }};
  add_recipe(std::move(name), {{tensor}, outputs, [](float value) { return value; }}, model);
}

const StoredTensor& find_companion(const StoredTensors& stored, const StoredTensor& tensor, std::string_view suffix) {
  const std::string name = tensor.name.substr(0, tensor.name.rfind('_')).append(suffix);
  const auto found = stored.find(name);
  if (found == stored.end()) throw ModelError("tensor " + printable(name) + " is missing");
  return found->second;
}

}  // namespace

void add_gpt_oss_experts(const StoredTensors& stored, const StoredTensor& tensor, std::string_view name,
                         const std::string& block, IndexedModel& model) {
  const bool is_down = name.starts_with("down_proj");
  const std::string stem = is_down ? "down_proj" : "gate_up_proj";
  const std::vector<OutputComb> combs = is_down
                                            ? std::vector<OutputComb>{{"ffn_down_exps", 0, 1}}
                                            : std::vector<OutputComb>{{"ffn_gate_exps", 0, 2}, {"ffn_up_exps", 1, 2}};
  for (const OutputComb& comb : combs) {
    const std::string target = block + comb.gguf_name;
    if (name == stem) {
      add_transposed(target + ".weight", tensor, comb, model);
    } else if (name == stem + "_bias") {
      add_expert_bias(target + ".bias", tensor, comb, model);
    } else if (name == stem + "_blocks") {
      add_fp4(target + ".weight", tensor, find_companion(stored, tensor, "_scales"), comb, model);
    } else if (name == stem + "_scales") {
      find_companion(stored, tensor, "_blocks");
    } else {
      throw ModelError("tensor " + printable(tensor.name) + " is not supported");
    }
  }
}

}  // namespace outrider::engine
