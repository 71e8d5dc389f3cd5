// The adapters that a model is served with, matched to its matrices. A matrix's adapters lie just after it, so they
// share its site and its place in the plan.
#pragma once

#include <map>
#include <span>
#include <vector>

#include "engine/adapters/adapter_file.h"
#include "kernels/adapter_ops.h"
#include "kernels/backend.h"

namespace outrider::engine {

// One adapter's two tensors for one tensor of the model.
struct AdapterPair {
  int adapter = 0;
  const TensorInfo* a = nullptr;
  const TensorInfo* b = nullptr;
  int rank = 0;
  double factor = 1;
};

// What becomes one kernels::PartAdapters.
struct AdapterStack {
  int num_inputs = 0;
  int num_outputs = 0;
  int num_experts = 1;
  int first_row = 0;  // of B, as in TensorRows
  bool is_table = false;
  std::vector<AdapterPair> pairs;

  [[nodiscard]] int num_groups() const;
};

struct LoadedAdapters {
  kernels::MatrixAdapters product;
  kernels::MatrixAdapters table;  // for looking tokens up, which differs from a tied head's product
};

// Its functions that read files throw ModelError, naming the adapter.
class AdapterSet {
 public:
  // Checks the headers against the model, and refuses by name whatever would not be applied.
  AdapterSet(std::span<const config::AdapterSetting> settings, const ModelFile& base, const ModelDescription& model);

  void widen(kernels::StepLimits& limits) const;
  // `type` is the backend's activation type. Both are 0 for a matrix without adapters.
  [[nodiscard]] size_t device_bytes(MatrixId id, DType type) const;
  [[nodiscard]] size_t source_bytes(MatrixId id, DType type) const;  // in the host's memory while they are loaded
  [[nodiscard]] LoadedAdapters load(MatrixId id, kernels::Backend& backend, std::byte* storage) const;

 private:
  static constexpr size_t kTable = kernels::kMaxMatrixParts;
  using Stacks = std::array<AdapterStack, kTable + 1>;  // a matrix's parts, and then its table

  void add_adapter(const ModelFile& base, const ModelDescription& model);
  void add_pair(const std::string& target, AdapterPair pair, const ModelFile& base, const ModelDescription& model);
  void widen_for(MatrixId id, const ModelDescription& model);

  std::vector<AdapterFile> files_;
  std::map<MatrixId, Stacks> stacks_;
  int max_ranks_ = 0;
  int max_outputs_ = 0;
};

// Puts the adapter's path before the message of any ModelError.
template <typename Work>
auto naming_adapter(const std::filesystem::path& path, const Work& work) {
  try {
    return work();
  } catch (const ModelError& error) {
    throw ModelError("adapter " + path.string() + ": " + error.what());
  }
}

}  // namespace outrider::engine
