#include "tests/speculative/toy_drafts.h"

#include <map>

#include "speculative/drafters.h"
#include "tests/engine/fake_hardware.h"

namespace outrider::testing {
namespace {

ToyFile toy_block_draft(bool is_dspark) {
  auto file = std::make_shared<ToyModel>("qwen3");
  file->set("general.architecture", "dflash");
  const std::map<std::string, int64_t> integers{
      {"block_count", 2},           {"embedding_length", kToyWidth}, {"feed_forward_length", 24},
      {"attention.head_count", 4},  {"attention.head_count_kv", 2},  {"attention.key_length", 8},
      {"block_size", kToyBlockSize}};
  for (const auto& [key, value] : integers) file->set("dflash." + key, value);
  file->set("dflash.attention.layer_norm_rms_epsilon", 0.1);  // large enough to matter
  file->set("dflash.target_layers", std::vector<int64_t>{1, 0});
  file->set("tokenizer.ggml.mask_token_id", int64_t{kToyControlToken});
  file->erase_tensor("token_embd.weight");
  file->erase_tensor("output.weight");
  file->add("fc.weight", {int64_t{2} * kToyWidth, kToyWidth});
  file->add("enc.output_norm.weight", {kToyWidth});
  if (!is_dspark) return file;
  file->add("markov_w1.weight", {kToyRank, kToyVocabSize});
  file->add("markov_w2.weight", {kToyRank, kToyVocabSize});
  file->add("conf_proj.weight", {kToyWidth + kToyRank, 1});
  file->add("conf_proj.bias", {1});
  return file;
}

}  // namespace

ToyFile toy_with_mtp(const std::string& family) {
  auto file = std::make_shared<ToyModel>(family);
  file->set(".block_count", int64_t{3});
  file->set(".nextn_predict_layers", int64_t{1});
  for (const engine::TensorInfo& tensor : std::vector(file->tensors())) {
    if (tensor.name.starts_with("blk.1.")) file->add("blk.2." + tensor.name.substr(6), tensor.dims);
  }
  file->add("blk.2.nextn.eh_proj.weight", {int64_t{2} * kToyWidth, kToyWidth});
  for (const std::string name : {"enorm", "hnorm"}) file->add("blk.2.nextn." + name + ".weight", {kToyWidth});
  return file;
}

ToyFile toy_draft(const std::string& kind, const std::string& family) {
  if (kind != "mtp") return toy_block_draft(kind == "dspark");
  ToyFile file = toy_with_mtp(family);
  for (const engine::TensorInfo& tensor : std::vector(file->tensors())) {
    if (tensor.name.starts_with("blk.0.") || tensor.name.starts_with("blk.1.")) file->erase_tensor(tensor.name);
  }
  return file;
}

void scale_tensor(ToyModel& file, const std::string& name, float factor) {
  const std::vector<int64_t> dims = file.find_tensor(name)->dims;
  std::vector<float> values = file.erase_tensor(name);
  for (float& value : values) value *= factor;
  file.add(name, dims, values);
}

std::unique_ptr<engine::LoadedModel> load_toy(const ToyModel& target, const ToyFile& draft,
                                              const config::EngineSettings& settings, bool on_fake_gpu) {
  const auto find = [&](const auto&, const engine::ModelFile& file, const engine::ModelDescription& model) {
    return draft ? speculative::read_drafter(settings.draft, draft, file, model, settings.model)
                 : speculative::find_drafter(settings, file, model);
  };
  return std::make_unique<engine::LoadedModel>(
      target, settings,
      engine::LoadOptions{.find_drafter = find, .find_hardware = FakeMachine{.has_gpu = on_fake_gpu}});
}

}  // namespace outrider::testing
