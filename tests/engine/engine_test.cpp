// The whole engine, with its thread, on small random models.
#include <atomic>
#include <thread>

#include "engine/loaded_model.h"
#include "engine/scheduler/rehearsal.h"
#include "server/cli/bench_limits.h"
#include "tests/catch.h"
#include "tests/engine/fake_hardware.h"
#include "tests/engine/scheduler_rig.h"
#include "tests/engine/toy_adapter.h"
#include "tests/temp_folder.h"

namespace outrider::testing {
namespace {

using namespace engine;

std::shared_ptr<LoadedModel> load(const ToyModel& file, const config::EngineSettings& settings = {},
                                  bool is_asynchronous = true) {
  auto model = std::make_shared<LoadedModel>(
      file, settings, LoadOptions{.find_hardware = FakeMachine{.is_asynchronous = is_asynchronous}});
  warm_up(model->stepper, model->caches, model->plan.limits);
  return model;
}

Output generate(Engine& engine, Request request) {
  Doorbell doorbell;
  const std::unique_ptr<Generation> generation = engine.submit(std::move(request), [&] { doorbell.ring(); });
  Output whole;
  while (!whole.finish) {
    while (!doorbell.answer()) doorbell.wait();
    Output output = generation->take();
    whole.tokens.insert(whole.tokens.end(), output.tokens.begin(), output.tokens.end());
    whole.finish = output.finish;
  }
  return whole;
}

std::vector<float> logprobs(Engine& engine, int prompt_tokens, int max_new_tokens, std::vector<float> scales = {}) {
  Request request = plain_request(prompt_tokens, max_new_tokens);
  request.adapter_scales = std::move(scales);
  request.num_top_logprobs = 2;
  std::vector<float> values;
  for (const TokenEvent& event : generate(engine, request).tokens) {
    values.insert(values.end(), {event.logprob, event.top_logprobs.at(1).logprob});
  }
  return values;
}

std::vector<float> logprobs(const ToyModel& file) {
  return logprobs(*start_engine(load(file, {.context_tokens = 64}), nullptr), 9, 4);
}

std::vector<float> joined(std::vector<std::vector<float>> parts, size_t num_experts = 1) {
  std::vector<float> values;
  for (size_t expert = 0; expert < num_experts; ++expert) {
    for (const std::vector<float>& part : parts) {
      const auto share = std::span(part).subspan(expert * part.size() / num_experts, part.size() / num_experts);
      values.insert(values.end(), share.begin(), share.end());
    }
  }
  return values;
}

TEST_CASE("clients on threads, chunked and pre-empted on a GPU, get what each gets alone on a CPU") {
  const ToyModel file(GENERATE("llama", "qwen3moe", "qwen35", "qwen35moe", "gemma4", "gpt-oss"));
  constexpr int kClients = 5;
  const auto busy = start_engine(load(file, {.context_tokens = 256, .micro_batch_tokens = 16}), nullptr);
  std::vector<std::vector<float>> results(kClients);
  std::vector<std::thread> threads;
  for (int i = 0; i < kClients; ++i) threads.emplace_back([&, i] { results[i] = logprobs(*busy, 30 + 9 * i, 70); });
  for (std::thread& thread : threads) thread.join();

  const auto quiet = start_engine(load(file, {}, /*is_asynchronous=*/false), nullptr);
  for (int i = 0; i < kClients; ++i) CHECK(results[i] == logprobs(*quiet, 30 + 9 * i, 70));
  CHECK(busy->stats().num_generated_tokens == kClients * 70);
}

TEST_CASE("each way of storing the same weights gives the same result") {
  SECTION("fused queries, keys and values, with fused or separate biases") {
    ToyModel file("qwen2");
    const std::vector<float> unbiased = logprobs(file);
    file.add("blk.0.attn_q.bias", {32});
    file.add("blk.0.attn_v.bias", {16});
    const std::vector<float> expected = logprobs(file);
    CHECK(expected != unbiased);
    file.add("blk.0.attn_qkv.weight", {kToyWidth, 64},
             joined({file.erase_tensor("blk.0.attn_q.weight"), file.erase_tensor("blk.0.attn_k.weight"),
                     file.erase_tensor("blk.0.attn_v.weight")}));
    CHECK(logprobs(file) == expected);
    file.add("blk.0.attn_qkv.bias", {64},
             joined({file.erase_tensor("blk.0.attn_q.bias"), std::vector<float>(16),
                     file.erase_tensor("blk.0.attn_v.bias")}));
    CHECK(logprobs(file) == expected);
  }
  SECTION("fused gate and up of experts") {
    ToyModel file("qwen35moe");
    const std::vector<float> expected = logprobs(file);
    file.add(
        "blk.1.ffn_gate_up_exps.weight", {kToyWidth, 48, 4},
        joined({file.erase_tensor("blk.1.ffn_gate_exps.weight"), file.erase_tensor("blk.1.ffn_up_exps.weight")}, 4));
    CHECK(logprobs(file) == expected);
  }
  SECTION("keys that double as values, and weights for keys in a layer that reads another's") {
    ToyModel file("gemma4");
    const std::vector<float> expected = logprobs(file);
    file.add("blk.1.attn_v.weight", {kToyWidth, 16}, ToyModel("gemma4").erase_tensor("blk.1.attn_k.weight"));
    file.add("blk.2.attn_k.weight", {kToyWidth, 16});
    file.add("blk.2.attn_k_norm.weight", {8});
    file.add("blk.3.attn_qkv.weight", {kToyWidth, 64},
             joined({file.erase_tensor("blk.3.attn_q.weight"), std::vector<float>(size_t{32} * kToyWidth, 1)}));
    CHECK(logprobs(file) == expected);
  }
  SECTION("a tied head") {
    ToyModel file("llama");
    file.add("token_embd.weight", {kToyWidth, kToyVocabSize}, ToyModel("llama").erase_tensor("output.weight"));
    const std::vector<float> expected = logprobs(file);
    file.erase_tensor("output.weight");
    CHECK(logprobs(file) == expected);
  }
}

TEST_CASE("Mistral's window changes nothing until a sequence outgrows it") {
  ToyModel file("llama");
  const auto logprobs_after = [&](int num_tokens) {
    return logprobs(*start_engine(load(file), nullptr), num_tokens, 1);
  };
  const std::vector<float> within = logprobs_after(kToyWindow);
  const std::vector<float> beyond = logprobs_after(kToyWindow + 1);
  file.set(".attention.sliding_window", int64_t{kToyWindow});
  CHECK(logprobs_after(kToyWindow) == within);
  CHECK(logprobs_after(kToyWindow + 1) != beyond);
}

TEST_CASE("output biases are applied") {
  ToyModel file("llama");
  const std::vector<float> unbiased = logprobs(file);
  const std::string name = GENERATE("blk.0.attn_output.bias", "blk.1.ffn_down.bias", "output.bias");
  file.add(name, {name == "output.bias" ? kToyVocabSize : kToyWidth});
  CHECK(logprobs(file) != unbiased);
}

TEST_CASE("suppressed tokens are never sampled") {
  ToyModel file("llama");
  file.set("tokenizer.ggml.suppress_tokens", std::vector<int64_t>{7});
  Request request = plain_request(3, 1);
  request.sampling.logit_bias = {{7, 100}, {8, 50}};
  CHECK(generate(*start_engine(load(file), nullptr), request).tokens.at(0).token == 8);
}

TEST_CASE("a bad header is refused before any device is opened") {
  ToyModel file("llama");
  file.set(GENERATE("tokenizer.ggml.pre", "tokenizer.chat_template", ".block_count"), 1.5);
  const LoadOptions no_backend{
      .find_hardware = [](const auto& /*settings*/) -> Hardware { throw std::logic_error("a device was opened"); }};
  CHECK_THROWS_AS(LoadedModel(file, {}, no_backend), ModelError);
  CHECK_THROWS_WITH(load_model({.model_path = "absent.gguf"}, no_backend), ContainsSubstring("absent.gguf: "));
}

TEST_CASE("a model split between GPU and CPU gives what it gives whole") {
  ToyModel file(GENERATE("llama", "qwen3moe", "qwen35", "qwen35moe", "gemma4", "gpt-oss"));
  if (GENERATE(false, true)) file.erase_tensor("output.weight");
  const std::vector<float> expected = logprobs(*start_engine(load(file, {.num_gpu_layers = 0}), nullptr), 70, 5);
  const auto num_layers = std::ssize(describe_model(file).layers);
  for (int num_gpu_layers = 1; num_gpu_layers <= num_layers; ++num_gpu_layers) {
    for (const int num_cpu_expert_layers : {0, 1, 2, 99}) {
      const auto engine = start_engine(load(file, {.num_gpu_layers = num_gpu_layers,
                                                   .micro_batch_tokens = 32,
                                                   .num_cpu_expert_layers = num_cpu_expert_layers}),
                                       nullptr);
      CHECK(engine->model().num_gpu_layers == num_gpu_layers);
      CHECK(logprobs(*engine, 70, 5) == expected);
      CHECK(logprobs(*engine, 70, 5) == expected);  // from the prefix cache
    }
  }
}

TEST_CASE("an adapter gives what merging it would, wherever the layers are") {
  const std::string family = GENERATE("llama", "qwen3moe", "qwen35moe");
  const ToyModel file(family);
  ToyModel merged(family);
  const test::TempFolder folder;
  config::EngineSettings settings{.micro_batch_tokens = 32};
  settings.model.adapters = {{folder.write("adapter.gguf", merge_toy_adapter(merged, 0.5F))}};
  const std::vector<float> plain = logprobs(*start_engine(load(file), nullptr), 70, 5);
  const std::vector<float> expected = logprobs(*start_engine(load(merged), nullptr), 70, 5);
  for (const auto& [num_gpu_layers, num_cpu_expert_layers] : {std::pair{0, 0}, {1, 0}, {2, 0}, {2, 1}}) {
    settings.num_gpu_layers = num_gpu_layers;
    settings.num_cpu_expert_layers = num_cpu_expert_layers;
    const auto engine = start_engine(load(file, settings), nullptr);
    CHECK(logprobs(*engine, 70, 5, {1}) != plain);  // so the recording and the cache have seen another scale
    const auto is_close = [](float got, float wanted) { return std::abs(got - wanted) < 2e-3; };
    CHECK(std::ranges::equal(logprobs(*engine, 70, 5, {0.5F}), expected, is_close));
    CHECK(logprobs(*engine, 70, 5, {0}) == plain);
    CHECK_THROWS_AS(logprobs(*engine, 70, 5, {1, 1}), RequestError);
  }
}

TEST_CASE("a device failure ends open and later requests, and is reported once") {
  const std::shared_ptr<LoadedModel> model = load(ToyModel("llama"));
  dynamic_cast<FakeGpu&>(*model->backend).num_steps_before_failure = 3;
  std::atomic<int> num_reports = 0;
  auto engine = start_engine(model, [&](const std::string& /*message*/) { ++num_reports; });
  for (const size_t num_tokens : {3, 0}) {
    const Output output = generate(*engine, plain_request(3, 50));
    CHECK(output.tokens.size() == num_tokens);
    CHECK(output.finish->reason == FinishReason::kError);
    CHECK_THAT(output.finish->detail, ContainsSubstring("fell off the bus"));
  }
  engine.reset();
  CHECK(num_reports == 1);
}

TEST_CASE("destroying the engine cancels what is left, and a reader may outlive it") {
  auto engine = start_engine(load(ToyModel("llama")), nullptr);
  const std::unique_ptr<Generation> generation = engine->submit(plain_request(3, -1), nullptr);
  engine.reset();
  CHECK(generation->take().finish.value().reason == FinishReason::kCancelled);
}

TEST_CASE("a step's cost counts the weights it touches, its caches and its products") {
  const std::shared_ptr<LoadedModel> model = load(ToyModel("mixtral"));
  const double attention = 16 * 64 + 32 * 16;
  const double expert = 3 * 16 * 24;
  const double weights = 2 * (attention + 16 * 4 + 2 * expert) + 16 * 30;
  const cli::StepCost cost = cli::step_cost(model->description, model->plan, {1, 1, 99});
  CHECK(cost.num_bytes == Approx(4 * weights + 2 * 100 * 2 * 16 * 2));
  CHECK(cost.num_flops == Approx(2 * weights + 2 * 100 * 4 * 32));
  // With one draft, two rows touch three of the four experts on average, and both reach the head.
  const cli::StepCost verified = cli::step_cost(model->description, model->plan, {1, 1, 99, 1});
  CHECK(verified.num_bytes == Approx(4 * (weights + 2 * expert) + 2 * 101 * 2 * 16 * 2));
  CHECK(verified.num_flops == Approx(2 * 2 * weights + 2 * (100 + 101) * 4 * 32));
  CHECK(cli::least_seconds({6, 8}, {.peak_bytes_per_second = 2, .peak_flops = 4}) == 3);
  CHECK(cli::least_seconds({6, 8}, {}) == 0);
}

}  // namespace
}  // namespace outrider::testing
