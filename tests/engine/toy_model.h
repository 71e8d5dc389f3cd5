// A very small random model in memory, whose header a test may change.
#pragma once

#include <map>
#include <string>
#include <vector>

#include "engine/formats/model_file.h"

namespace outrider::testing {

// Tokens 0 to 25 are the letters, 26 and 27 the two bytes of "é", 28 a control token and 29 the end token.
inline constexpr int kToyVocabSize = 30;
inline constexpr TokenId kToyControlToken = 28;
inline constexpr TokenId kToyEndToken = 29;
inline constexpr int kToyWidth = 16;
inline constexpr int kToyWindow = 20;

engine::Metadata toy_tokenizer_metadata();

// Two layers, with 4 query heads and 2 KV heads of size 8. In the hybrids, the first layer is a delta net.
class ToyModel : public engine::ModelFile {
 public:
  // Any supported architecture, or "mixtral" for llama with experts. "gemma4" has all that any of its kind has, in
  // four layers, of which the last two read the caches of the first two. It and "gpt-oss" have a window in even layers.
  explicit ToyModel(const std::string& family);

  // A key that begins with "." gets the architecture before it.
  void set(const std::string& key, engine::Metadata::Value value);
  void erase_key(const std::string& key);
  // Random values if none are given; they depend only on the name.
  void add(const std::string& name, std::vector<int64_t> dims, std::vector<float> values = {});
  // Returns its values.
  std::vector<float> erase_tensor(const std::string& name);

  const std::filesystem::path& path() const override { return path_; }
  const engine::Metadata& metadata() const override { return metadata_; }
  const std::vector<engine::TensorInfo>& tensors() const override { return tensors_; }
  const engine::TensorInfo* find_tensor(std::string_view name) const override;
  engine::TensorData read(const engine::TensorInfo& tensor) const override;

 private:
  void add_attention(const std::string& at, bool is_gated);
  void make_gemma4();
  void make_gpt_oss();
  void add_delta_net(const std::string& at);
  void add_swiglu(const std::string& at, const std::string& suffix, int num_experts);

  std::filesystem::path path_ = "toy.gguf";
  std::string architecture_;
  std::map<std::string, engine::Metadata::Value> keys_;
  engine::Metadata metadata_;
  std::vector<engine::TensorInfo> tensors_;
  std::map<std::string, std::vector<float>> values_;
};

}  // namespace outrider::testing
