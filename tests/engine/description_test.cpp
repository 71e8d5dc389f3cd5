#include "engine/models/description.h"

#include <cmath>

#include "engine/models/weights.h"
#include "tests/catch.h"
#include "tests/engine/toy_model.h"

namespace outrider::testing {
namespace {

using namespace engine;

void check_refused(const ToyModel& file, const std::string& cause) {
  CHECK_THROWS_AS(describe_model(file), ModelError);
  CHECK_THROWS_WITH(describe_model(file), ContainsSubstring(cause));
}

void check_key_refused(const std::string& family, const std::string& key, const Metadata::Value& value,
                       const std::string& cause = {}) {
  ToyModel file(family);
  file.set(key, value);
  check_refused(file, cause.empty() ? key : cause);
}

const RopeDescription& rope_of(const ModelDescription& model) {
  return std::get<AttentionBlock>(model.layers.back().mixer).rope;
}

void check_frequencies(const ToyModel& file, const std::vector<double>& expected) {
  const ModelDescription model = describe_model(file);
  const std::vector<float> values = read_vector(file, model.vectors[static_cast<size_t>(rope_of(model).frequencies)]);
  REQUIRE(values.size() == expected.size());
  for (size_t i = 0; i < values.size(); ++i) CHECK(values[i] == Approx(expected[i]));
}

TEST_CASE("each tensor is named when it is missing or of the wrong shape") {
  const std::string family =
      GENERATE("llama", "mixtral", "qwen2", "qwen3", "qwen3moe", "qwen35", "qwen35moe", "gemma4", "gpt-oss");
  const ToyModel whole(family);
  CHECK(describe_model(whole).layers.size() == (family == "gemma4" ? 4 : 2));
  for (const TensorInfo& tensor : whole.tensors()) {
    ToyModel file(family);
    std::vector<int64_t> dims = tensor.dims;
    ++dims.back();
    file.add(tensor.name, dims);
    check_refused(file, tensor.name + " has shape");
    file.erase_tensor(tensor.name);
    if (family == "gemma4" && tensor.name.ends_with("ffn_gate_inp.weight")) {
      check_refused(file, "is not supported");  // the layer reads as dense, and its experts as strays
    } else if (tensor.name != "output.weight") {
      check_refused(file, tensor.name + " is missing");
    }
  }
}

TEST_CASE("a key that is missing, absurd or inconsistent is named") {
  for (const char* key :
       {".block_count", ".context_length", ".embedding_length", ".attention.head_count", ".expert_count",
        ".expert_used_count", ".ssm.state_size", ".ssm.group_count", ".attention.layer_norm_rms_epsilon"}) {
    ToyModel file("qwen35moe");
    file.erase_key(key);
    check_refused(file, std::string(key) + " is missing");
    for (const Metadata::Value& value : std::vector<Metadata::Value>{int64_t{0}, int64_t{-1}, 1e300, "7"}) {
      check_key_refused("qwen35moe", key, value);
    }
  }
  check_key_refused("llama", ".block_count", int64_t{1} << 40U);
  check_key_refused("llama", ".block_count", int64_t{3}, "blk.2.attn_norm.weight is missing");
  check_key_refused("llama", ".block_count", int64_t{1}, "blk.1.");
  check_key_refused("llama", ".embedding_length", int64_t{12});
  check_key_refused("llama", ".attention.head_count_kv", int64_t{3});
  check_key_refused("llama", ".attention.head_count_kv", std::vector<int64_t>{2});
  check_key_refused("llama", ".attention.head_count_kv", std::vector<int64_t>{2, 1});
  check_key_refused("llama", ".attention.value_length", int64_t{16});
  check_key_refused("llama", ".rope.dimension_count", int64_t{10});
  check_key_refused("llama", ".rope.freq_base", std::nan(""));
  check_key_refused("llama", "tokenizer.ggml.suppress_tokens", std::vector<int64_t>{kToyVocabSize});
  check_key_refused("qwen3moe", ".expert_used_count", int64_t{5});
  check_key_refused("qwen35", ".ssm.inner_size", int64_t{64});
  check_key_refused("qwen35", ".ssm.time_step_rank", int64_t{3});
  check_key_refused("qwen35", ".full_attention_interval", int64_t{0});
  check_key_refused("qwen35", ".nextn_predict_layers", int64_t{2});
}

TEST_CASE("what would change the result and is not implemented is refused by name") {
  check_key_refused("llama", "general.architecture", "mamba", "architecture 'mamba' is not supported");
  check_key_refused("llama", "general.type", "adapter");
  check_key_refused("llama", ".rope.scaling.type", "longrope", "longrope");
  check_key_refused("llama", ".attention.sliding_window", int64_t{-1});
  check_key_refused("llama", ".final_logit_softcapping", 30.0);
  check_key_refused("qwen3", ".attention.causal", false);
  check_key_refused("qwen3", "prism.hadamard.version", int64_t{1});
  check_key_refused("qwen35", ".ssm.v_head_reordered", false);
  for (const char* name : {"blk.0.attn_q.scale", "blk.1.ffn_up.bias", "blk.1.ffn_gate.bias", "rope_factors_long.weight",
                           "cls.output.weight", "blk.0.attn_sinks.weight"}) {
    ToyModel file("llama");
    file.add(name, {1});
    check_refused(file, name);
  }
}

TEST_CASE("nextn blocks and other tensors with no part in the logits are left unloaded") {
  ToyModel file("qwen35");
  const size_t num_matrices = describe_model(file).matrices.size();
  file.set(".block_count", int64_t{3});
  file.set(".nextn_predict_layers", int64_t{1});
  for (const char* name : {"blk.2.nextn.eh_proj.weight", "v.patch_embd.weight", "blk.0.ffn_up.input_scale"}) {
    file.add(name, {8});
  }
  CHECK(describe_model(file).matrices.size() == num_matrices);
}

TEST_CASE("windows and shared caches that make no sense are refused") {
  check_key_refused("gemma4", ".attention.sliding_window", int64_t{0});
  check_key_refused("gemma4", ".attention.sliding_window_pattern", std::vector<int64_t>{1, 0, 1});
  check_key_refused("gemma4", ".attention.shared_kv_layers", int64_t{4});
  check_key_refused("gemma4", ".attention.shared_kv_layers", int64_t{3}, "no full layer whose keys it could read");
  check_key_refused("gemma4", ".embedding_length_per_layer_input", int64_t{1} << 20U);
  check_key_refused("gemma4", ".final_logit_softcapping", -1.0);
  check_key_refused("gpt-oss", ".attention.sliding_window", int64_t{0});
  check_key_refused("gpt-oss", ".rope.freq_base_swa", 500.0);
}

TEST_CASE("gpt-oss's windows follow a period or a list") {
  ToyModel file("gpt-oss");
  const auto rings = [&] {
    std::vector<bool> result;
    const ModelDescription model = describe_model(file);
    for (const auto& layer : model.layers) result.push_back(std::get<AttentionBlock>(layer.mixer).has_ring());
    return result;
  };
  CHECK(rings() == std::vector{true, false});
  file.set(".attention.sliding_window_pattern", int64_t{1});
  CHECK(rings() == std::vector{false, false});
  file.set(".attention.sliding_window_pattern", std::vector<int64_t>{0, 1});
  CHECK(rings() == std::vector{false, true});
}

TEST_CASE("per-layer keys are followed") {
  ToyModel file("qwen35");
  file.set(".full_attention_interval", int64_t{4});
  file.set(".attention.recurrent_layers", std::vector<int64_t>{1, 0});
  file.set(".attention.head_count_kv", std::vector<int64_t>{0, 2});
  const ModelDescription model = describe_model(file);
  CHECK(std::holds_alternative<DeltaNetBlock>(model.layers[0].mixer));
  CHECK(std::get<AttentionBlock>(model.layers[1].mixer).shape.num_kv_heads == 2);
}

TEST_CASE("rotary frequencies follow the base, rope_freqs and the scaling") {
  ToyModel file("llama");
  CHECK(rope_of(describe_model(file)).adjacent_pairs);
  CHECK_FALSE(rope_of(describe_model(ToyModel("qwen2"))).adjacent_pairs);
  check_frequencies(file, {1, 0.1, 0.01, 0.001});
  SECTION("partial") {
    file.set(".rope.dimension_count", int64_t{4});
    check_frequencies(file, {1, 0.01});
  }
  SECTION("divisors") {
    file.add("rope_freqs.weight", {4}, {1, 2, 4, 8});
    check_frequencies(file, {1, 0.05, 0.0025, 0.000125});
  }
  SECTION("linear") {
    file.set(".rope.scaling.factor", 2.0);
    check_frequencies(file, {0.5, 0.05, 0.005, 0.0005});
    file.set(".rope.scaling.type", "none");
    check_frequencies(file, {1, 0.1, 0.01, 0.001});
  }
  SECTION("YaRN, whose ramp here runs from pair 1 to pair 3") {
    file.set(".rope.scaling.type", "yarn");
    file.set(".rope.scaling.factor", 4.0);
    file.set(".rope.scaling.original_context_length", int64_t{4096});
    check_frequencies(file, {1, 0.1, 0.00625, 0.00025});
    CHECK(rope_of(describe_model(file)).magnitude == Approx(1.138629));
  }
}

}  // namespace
}  // namespace outrider::testing
