// Checked access to a model's keys and tensors, for the functions that describe it.
#pragma once

#include <cstdint>
#include <optional>
#include <set>
#include <string>
#include <vector>

#include "engine/models/description.h"

namespace outrider::engine {

// Bounds on what a header may claim. They keep every product of sizes within an int.
inline constexpr int kMaxWidth = 1 << 20;
inline constexpr int kMaxHeads = 1024;
inline constexpr int kMaxHeadSize = 4096;
inline constexpr int kMaxLayers = 4096;
inline constexpr int kMaxExperts = 4096;
inline constexpr int kMaxTrainedContextTokens = 1 << 24;

struct NamedRows {
  std::string name;  // without ".weight"
  int num_outputs = 0;
};

// Keys are given without the architecture's prefix. Every failure is a ModelError that names the key or tensor.
class HeaderReader {
 public:
  // Matrices and vectors are added to `model`, whose architecture is already set.
  HeaderReader(const ModelFile& file, ModelDescription& model, config::ModelSettings settings = {})
      : file_(file), model_(model), settings_(std::move(settings)) {}

  [[nodiscard]] const config::ModelSettings& settings() const { return settings_; }
  [[nodiscard]] ModelDescription& model() const { return model_; }
  [[nodiscard]] const Metadata& metadata() const { return file_.metadata(); }
  [[nodiscard]] std::string full_key(const std::string& key) const { return model_.architecture + "." + key; }
  [[nodiscard]] bool has_key(const std::string& key) const { return metadata().find(full_key(key)) != nullptr; }
  [[noreturn]] void refuse_key(const std::string& key, const std::string& complaint) const;

  struct Range {
    int min = 1;
    int max = kMaxWidth;
    int multiple_of = 1;
  };
  // Without a fallback the key is required.
  [[nodiscard]] int integer(const std::string& key, Range range, std::optional<int> fallback = {}) const;
  // For keys that hold either one value or one for each layer.
  [[nodiscard]] int layer_integer(const std::string& key, int layer, Range range,
                                  std::optional<int> fallback = {}) const;
  [[nodiscard]] double positive_number(const std::string& key, std::optional<double> fallback = {}) const;

  [[nodiscard]] bool has_tensor(const std::string& name) const { return file_.find_tensor(name) != nullptr; }
  // Checks a tensor's shape and marks it as used.
  const TensorInfo& take_tensor(const std::string& name, std::vector<int64_t> dims);
  [[nodiscard]] bool is_taken(const std::string& name) const { return taken_.contains(name); }

  // The tensors' outputs side by side.
  MatrixId stacked_matrix(const std::vector<NamedRows>& parts, int num_inputs, int num_experts = 1);
  MatrixId gated_matrix(const std::string& gate, const std::string& up, int num_inputs, int num_outputs,
                        int num_experts = 1);
  // From one tensor that holds, for each expert, the gate's rows and then up's.
  MatrixId fused_gated_matrix(const std::string& name, int num_inputs, int num_outputs, int num_experts);
  // A stacked matrix with whichever of its parts' biases the file has.
  Linear linear(const std::vector<NamedRows>& parts, int num_inputs);
  std::optional<VectorId> bias(const std::vector<NamedRows>& parts);
  MatrixId add_matrix(MatrixSource source);

  VectorId vector(const std::string& name, const std::vector<int64_t>& dims);
  VectorId add_vector(VectorSource source);
  // Refuses a tensor that is too large for a vector, or for half of one.
  [[nodiscard]] static int count_vector_values(const TensorInfo& tensor);

 private:
  [[nodiscard]] int checked(const std::string& key, std::optional<int64_t> value, Range range) const;

  const ModelFile& file_;
  ModelDescription& model_;
  config::ModelSettings settings_;
  std::set<std::string> taken_;
};

}  // namespace outrider::engine
