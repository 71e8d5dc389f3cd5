#include <cmath>
#include <map>
#include <nlohmann/json.hpp>

#include "tests/catch.h"
#include "tests/engine/formats/reading.h"
#include "tests/temp_folder.h"

namespace outrider::test {
namespace {

using nlohmann::json;
using Floats = std::vector<float>;
using Dims = std::vector<int64_t>;

// F32 values that count up from `first`, in PyTorch's shape.
struct Ramp {
  Dims shape;
  float first = 0;
};
using Ramps = std::map<std::string, Ramp>;

std::string with_header(const std::string& header, const std::string& data) {
  return raw(uint64_t{header.size()}) + header + data;
}

std::string safetensors(const Ramps& tensors) {
  json header = json::parse(R"({"__metadata__": {"format": "pt"}})");
  std::string data;
  for (const auto& [name, ramp] : tensors) {
    const size_t start = data.size();
    int64_t num_values = 1;
    for (const int64_t dim : ramp.shape) num_values *= dim;
    for (int64_t i = 0; i < num_values; ++i) data += raw(ramp.first + static_cast<float>(i));
    header[name] = {{"dtype", "F32"}, {"shape", ramp.shape}, {"data_offsets", {start, data.size()}}};
  }
  return with_header(header.dump(), data);
}

constexpr const char* kConfig = R"({
  "model_type": "llama", "vocab_size": 2, "hidden_size": 8, "intermediate_size": 4, "num_hidden_layers": 2,
  "num_attention_heads": 2, "num_key_value_heads": 1, "max_position_embeddings": 8192, "rope_scaling": null,
  "num_experts": 2, "moe_intermediate_size": 2, "shared_expert_intermediate_size": 2, "norm_topk_prob": true,
  "linear_num_key_heads": 2, "linear_num_value_heads": 6, "linear_key_head_dim": 2, "linear_value_head_dim": 2})";

struct HfFolder : TempFolder {
  // `changes` is the inside of a JSON object, whose members replace kConfig's.
  explicit HfFolder(const std::string& changes = "", const Ramps& tensors = {}) {
    json config = json::parse(kConfig);
    config.update(json::parse("{" + changes + "}"));
    write("config.json", config.dump());
    write("model.safetensors", safetensors(tensors));
    write("tokenizer.json", R"({"pre_tokenizer": {"type": "ByteLevel"},
                                "model": {"type": "BPE", "vocab": {"a": 0, "b": 1}, "merges": []}})");
  }

  [[nodiscard]] auto open() const { return engine::open_model_file(path()); }
};

}  // namespace

TEST_CASE("llama's queries and keys are interleaved within each head, and no other family's") {
  const Ramps tensors{{"model.layers.1.self_attn.q_proj.bias", {{8}}},
                      {"model.layers.1.self_attn.k_proj.weight", {{4, 2}}},
                      {"model.layers.1.self_attn.rotary_emb.inv_freq", {{2}}},
                      {"model.layers.1.post_attention_layernorm.weight", {{2}}}};
  const auto llama = HfFolder("", tensors).open();
  CHECK(floats_of(*llama, "blk.1.attn_q.bias") == Floats{0, 2, 1, 3, 4, 6, 5, 7});
  CHECK(floats_of(*llama, "blk.1.attn_k.weight") == Floats{0, 1, 4, 5, 2, 3, 6, 7});
  CHECK(tensor_of(*llama, "blk.1.attn_k.weight").dims == Dims{2, 4});
  CHECK(floats_of(*llama, "blk.1.ffn_norm.weight") == Floats{0, 1});
  CHECK(llama->tensors().size() == 3);
  const auto qwen = HfFolder(R"("model_type": "qwen2")", tensors).open();
  CHECK(floats_of(*qwen, "blk.1.attn_k.weight") == Floats{0, 1, 2, 3, 4, 5, 6, 7});
}

TEST_CASE("qwen35's value heads, norms and decay rates are converted") {
  const std::string layer = "model.language_model.layers.0.";
  const HfFolder folder(R"("model_type": "qwen3_5", "text_config": )" + std::string(kConfig),
                        {{layer + "linear_attn.dt_bias", {{6}}},
                         {layer + "linear_attn.A_log", {{6}}},
                         {layer + "linear_attn.conv1d.weight", {{20, 1, 2}}},
                         {layer + "linear_attn.out_proj.weight", {{2, 12}}},
                         {layer + "linear_attn.norm.weight", {{2}}},
                         {layer + "post_attention_layernorm.weight", {{2}}},
                         {"model.visual.blocks.0.weight", {{1}}},
                         {"mtp.norm.weight", {{1}}}});
  const auto model = folder.open();
  CHECK(model->metadata().text("general.architecture") == "qwen35");
  CHECK(model->metadata().integer("qwen35.rope.dimension_count") == 64);
  CHECK(model->metadata().integer("qwen35.ssm.inner_size") == 12);
  CHECK(model->tensors().size() == 6);
  CHECK(floats_of(*model, "blk.0.ssm_dt.bias") == Floats{0, 3, 1, 4, 2, 5});
  CHECK(floats_of(*model, "blk.0.ssm_a")[1] == Approx(-std::exp(3)));
  CHECK(floats_of(*model, "blk.0.ssm_out.weight") ==
        Floats{0, 1, 6, 7, 2, 3, 8, 9, 4, 5, 10, 11, 12, 13, 18, 19, 14, 15, 20, 21, 16, 17, 22, 23});
  CHECK(tensor_of(*model, "blk.0.ssm_conv1d.weight").dims == Dims{2, 20});
  const Floats taps = floats_of(*model, "blk.0.ssm_conv1d.weight");
  CHECK(Floats(taps.begin() + 14, taps.begin() + 26) == Floats{14, 15, 16, 17, 18, 19, 28, 29, 30, 31, 20, 21});
  CHECK(floats_of(*model, "blk.0.ssm_norm.weight") == Floats{0, 1});
  CHECK(floats_of(*model, "blk.0.post_attention_norm.weight") == Floats{1, 2});
}

TEST_CASE("qwen35's MTP head reads as a block after the last") {
  const HfFolder folder(R"("model_type": "qwen3_5", "text_config": )" + std::string(kConfig),
                        {{"mtp.fc.weight", {{2, 4}}},
                         {"mtp.pre_fc_norm_embedding.weight", {{2}, 10}},
                         {"mtp.pre_fc_norm_hidden.weight", {{2}, 20}},
                         {"mtp.norm.weight", {{2}, 30}},
                         {"mtp.layers.0.input_layernorm.weight", {{2}, 40}},
                         {"mtp.layers.1.input_layernorm.weight", {{2}}}});
  const auto model = folder.open();
  CHECK(model->metadata().integer("qwen35.block_count") == 3);
  CHECK(model->metadata().integer("qwen35.nextn_predict_layers") == 1);
  CHECK(model->tensors().size() == 5);
  CHECK(tensor_of(*model, "blk.2.nextn.eh_proj.weight").dims == Dims{4, 2});
  CHECK(floats_of(*model, "blk.2.nextn.enorm.weight") == Floats{11, 12});
  CHECK(floats_of(*model, "blk.2.nextn.hnorm.weight") == Floats{21, 22});
  CHECK(floats_of(*model, "blk.2.nextn.shared_head_norm.weight") == Floats{31, 32});
  CHECK(floats_of(*model, "blk.2.attn_norm.weight") == Floats{41, 42});
}

TEST_CASE("experts read the same whether they are stored fused or one by one") {
  const std::string experts = "model.layers.0.mlp.experts.";
  const Ramps fused{{experts + "gate_up_proj", {{2, 4, 2}}}};
  const Ramps separate{{experts + "0.gate_proj.weight", {{2, 2}, 0}},
                       {experts + "0.up_proj.weight", {{2, 2}, 4}},
                       {experts + "1.gate_proj.weight", {{2, 2}, 8}},
                       {experts + "1.up_proj.weight", {{2, 2}, 12}}};
  for (const Ramps& tensors : {fused, separate}) {
    const auto model = HfFolder(R"("model_type": "qwen3_moe")", tensors).open();
    CHECK(tensor_of(*model, "blk.0.ffn_up_exps.weight").dims == Dims{2, 2, 2});
    CHECK(floats_of(*model, "blk.0.ffn_gate_exps.weight") == Floats{0, 1, 2, 3, 8, 9, 10, 11});
    CHECK(floats_of(*model, "blk.0.ffn_up_exps.weight") == Floats{4, 5, 6, 7, 12, 13, 14, 15});
  }
}

TEST_CASE("vectors are widened to F32 and matrices keep their type") {
  const HfFolder folder;
  folder.write("model.safetensors", with_header(R"({
      "model.norm.weight": {"dtype": "BF16", "shape": [1], "data_offsets": [0, 2]},
      "lm_head.weight": {"dtype": "F16", "shape": [1, 1], "data_offsets": [2, 4]}})",
                                                raw(uint16_t{0xC020}, uint16_t{0})));
  const auto model = folder.open();
  CHECK(floats_of(*model, "output_norm.weight") == Floats{-2.5});
  CHECK(tensor_of(*model, "output.weight").type == DType::kF16);
}

TEST_CASE("RoPE settings are read in the spellings of transformers 4 and 5") {
  for (const char* changes : {R"("rope_theta": 500, "rope_scaling": {"type": "yarn", "factor": 4, "beta_fast": 16})",
                              R"("rope_parameters": {"rope_theta": 500, "rope_type": "yarn", "beta_fast": 16,
                                                     "original_max_position_embeddings": 2048})"}) {
    const auto model = HfFolder(changes).open();
    CHECK(model->metadata().number("llama.rope.freq_base") == 500);
    CHECK(model->metadata().text("llama.rope.scaling.type") == "yarn");
    CHECK(model->metadata().number("llama.rope.scaling.factor") == 4);
    CHECK(model->metadata().number("llama.rope.scaling.yarn_beta_fast") == 16);
  }
  // Wavelengths of 2 pi times 1, 10, 100 and 1000 make 20.4, 2.04, 0.2 and 0.02 turns in the original context.
  const auto model = HfFolder(R"("head_dim": 8, "rope_scaling": {"rope_type": "llama3", "factor": 8,
                                 "original_max_position_embeddings": 128})")
                         .open();
  const Floats divisors = floats_of(*model, "rope_freqs.weight");
  CHECK(divisors == Floats{1, divisors.at(1), 8, 8});
  CHECK(divisors[1] == Approx(2.33912));
}

TEST_CASE("a config that the engine would not follow is refused by name") {
  const std::vector<std::pair<std::string, std::string>> cases{
      {R"("model_type": "gpt2")", "'config.json': model_type 'gpt2' is not supported"},
      {R"("quantization_config": {"quant_method": "awq"})", "quantised checkpoints ('awq')"},
      {R"("hidden_size": null)", "hidden_size is missing"},
      {R"("hidden_size": "8")", "hidden_size must be a whole number"},
      {R"("num_attention_heads": 0)", "num_attention_heads must be a whole number"},
      {R"("num_hidden_layers": 1e30)", "num_hidden_layers must be a whole number"},
      {R"("head_dim": 3)", "head_dim must be even"},
      {R"("hidden_act": "gelu")", "hidden_act 'gelu'"},
      {R"("rope_scaling": {"type": "longrope"})", "rope_type 'longrope'"},
      {R"("rope_scaling": [])", "rope_scaling must be an object"},
      {R"("partial_rotary_factor": 0.5)", "partial_rotary_factor"},
      {R"("tie_word_embeddings": false)", "'lm_head.weight' is missing"},
      {R"("model_type": "mistral", "sliding_window": 4096)", "opened"},
      {R"("model_type": "gemma4_text")", "opened"},
      {R"("model_type": "gemma4_text", "use_bidirectional_attention": "all")", "use_bidirectional_attention"},
      {R"("model_type": "gemma4_text", "hidden_activation": "relu")", "hidden_activation 'relu'"},
      {R"("model_type": "gemma4_text", "per_layer_config": {"2": {}})", "'2', which is no layer"},
      {R"("model_type": "gemma4_text", "per_layer_config": {"1": {"sliding_window": 4}})", "sets 'sliding_window'"},
      {R"("model_type": "gemma4_text", "layer_types": ["chunked", "full_attention"])", "layer_types holds 'chunked'"},
      {R"("model_type": "gemma4_text", "quantization_config": {"quant_method": "mxfp4"})", "checkpoints ('mxfp4')"},
      {R"("model_type": "gpt_oss", "swiglu_limit": 10)", "swiglu_limit"},
      {R"("model_type": "mistral", "sliding_window": null)", "opened"},
      {R"("model_type": "qwen2", "sliding_window": 64)", "opened"},
      {R"("model_type": "qwen2", "use_sliding_window": true, "max_window_layers": 2)", "opened"},
      {R"("model_type": "qwen2", "use_sliding_window": true, "max_window_layers": 1)", "sliding_window is not"},
      {R"("model_type": "qwen3_moe", "norm_topk_prob": false)", "norm_topk_prob"},
      {R"("model_type": "qwen3_moe", "mlp_only_layers": [0])", "mlp_only_layers"},
      {R"("model_type": "qwen3_5_text", "linear_num_value_heads": 5)", "must be a multiple"},
      {R"("model_type": "qwen3_5_text", "layer_types": ["full_attention"])", "layer_types"},
  };
  for (const auto& [changes, cause] : cases) CHECK_THAT(refusal(HfFolder(changes).path()), ContainsSubstring(cause));
}

TEST_CASE("tensors that do not fit the config are refused") {
  const std::string experts = "model.layers.0.mlp.experts.";
  const std::vector<std::pair<Ramps, std::string>> cases{
      {{{"model.layers.0.mlp.up_proj.weight_scale", {{1}}}}, "weight_scale' is not supported"},
      {{{"model.layers.2.input_layernorm.weight", {{8}}}}, "past the last layer"},
      {{{experts + "gate_up_proj", {{2, 6, 2}}}}, "a dimension of 6 where config.json implies 4"},
      {{{experts + "1.up_proj.weight", {{2, 2}}}}, "a set of 2 experts"},
      {{{experts + "0.up_proj.weight", {{2, 2}}}, {experts + "1.up_proj.weight", {{1, 2}}}}, "differ in type or shape"},
  };
  for (const auto& [tensors, cause] : cases) {
    CHECK_THAT(refusal(HfFolder(R"("model_type": "qwen3_moe")", tensors).path()), ContainsSubstring(cause));
  }
}

TEST_CASE("gpt-oss's experts are transposed and parted, and its blocks checked") {
  const std::string config = R"("model_type": "gpt_oss", "num_local_experts": 2, "rope_scaling": {})";
  const std::string name = "model.layers.0.mlp.experts.gate_up_proj";
  const auto model = HfFolder(config, {{name, {{2, 2, 4}}}, {name + "_bias", {{2, 4}}}}).open();
  CHECK(floats_of(*model, "blk.0.ffn_gate_exps.weight") == Floats{0, 4, 2, 6, 8, 12, 10, 14});
  CHECK(floats_of(*model, "blk.0.ffn_up_exps.weight") == Floats{1, 5, 3, 7, 9, 13, 11, 15});
  CHECK(floats_of(*model, "blk.0.ffn_up_exps.bias") == Floats{1, 3, 5, 7});
  const std::vector<std::pair<Ramps, std::string>> cases{
      {{{name, {{2, 2, 3}}}}, "odd number of outputs"},
      {{{name, {{2, 4}}}}, "three dimensions"},
      {{{name + "_blocks", {{2, 2, 1, 16}}}}, "_scales' is missing"},
      {{{name + "_scales", {{2, 2, 1}}}}, "_blocks' is missing"},
      {{{name + "_blocks", {{2, 2, 1, 16}}}, {name + "_scales", {{2, 2, 1}}}}, "not the codes and scales of MXFP4"},
  };
  for (const auto& [tensors, cause] : cases)
    CHECK_THAT(refusal(HfFolder(config, tensors).path()), ContainsSubstring(cause));
}

TEST_CASE("Gemma's full layers have their own heads, in either spelling") {
  const std::string heads =
      GENERATE(R"("attention_k_eq_v": true, "global_head_dim": 16, "num_global_key_value_heads": 2)",
               R"("per_layer_config": {"01": {"head_dim": 16, "num_key_value_heads": 2}})");
  const auto model = HfFolder(R"("model_type": "gemma4_text", "head_dim": 8, )" + heads).open();
  CHECK(model->metadata().integer("gemma4.attention.key_length") == 16);
  CHECK(model->metadata().integer("gemma4.attention.key_length_swa") == 8);
  CHECK(*model->metadata().integers("gemma4.attention.head_count_kv") == Dims{1, 2});
  CHECK(floats_of(*model, "rope_freqs.weight") == Floats{1, 1, 1e30F, 1e30F, 1e30F, 1e30F, 1e30F, 1e30F});
}

TEST_CASE("a bad safetensors file is refused with its name and the cause") {
  const auto norm = [](const std::string& fields) {
    return with_header("{\"norm.weight\": {" + fields + "}}", "12345678");
  };
  const std::vector<std::pair<std::string, std::string>> cases{
      {"", "'model.safetensors': the file is empty"},
      {"abc", "cut off"},
      {"version https://git-lfs.github.com/spec/v1\n", "Git LFS pointer"},
      {raw(~uint64_t{0}) + "{}", "claims a header of 18446744073709551615 bytes"},
      {with_header("{", ""), "invalid JSON"},
      {with_header("[]", ""), "not an object"},
      {with_header(std::string(100000, '['), ""), "nested too deeply"},
      {norm(R"("dtype": "F32", "shape": [-2], "data_offsets": [0, 8])"), "lacks a valid"},
      {norm(R"("dtype": "F32", "shape": [2], "data_offsets": [8, 0])"), "lacks a valid"},
      {norm(R"("dtype": "F32", "shape": [3], "data_offsets": [0, 12])"), "before the end of tensor"},
      {norm(R"("dtype": "F32", "shape": [3], "data_offsets": [0, 8])"), "its shape needs 12"},
      {norm(R"("dtype": "F32", "shape": [4294967296, 4294967296], "data_offsets": [0, 0])"), "impossible dimension"},
      {norm(R"("dtype": "F8_E4M3", "shape": [8], "data_offsets": [0, 8])"), "unsupported type 'F8_E4M3'"},
  };
  const HfFolder folder;
  for (const auto& [bytes, cause] : cases) {
    folder.write("model.safetensors", bytes);
    CHECK_THAT(refusal(folder.path()), ContainsSubstring(cause));
  }
}

TEST_CASE("shards are found through the index") {
  const HfFolder folder;
  std::filesystem::remove(folder.path() / "model.safetensors");
  CHECK_THAT(refusal(folder.path()), ContainsSubstring("neither model.safetensors nor"));
  folder.write("model.safetensors.index.json", R"({"weight_map": {"x": "../a.safetensors"}})");
  CHECK_THAT(refusal(folder.path()), ContainsSubstring("no file name in this folder"));

  folder.write("model.safetensors.index.json",
               "\xEF\xBB\xBF{\r\n\"weight_map\": {\"norm.weight\": \"a\", \"lm_head.weight\": \"b\"}}\r\n");
  folder.write("a", safetensors({{"norm.weight", {{1}, 5}}}));
  CHECK_THAT(refusal(folder.path()), ContainsSubstring("'b': cannot open"));
  folder.write("b", safetensors({{"norm.weight", {{1}, 6}}}));
  CHECK_THAT(refusal(folder.path()), ContainsSubstring("in another shard too"));
  folder.write("b", safetensors({{"lm_head.weight", {{1}, 7}}}));
  CHECK(floats_of(*folder.open(), "output_norm.weight") == Floats{5});
  CHECK(floats_of(*folder.open(), "output.weight") == Floats{7});
}

}  // namespace outrider::test
