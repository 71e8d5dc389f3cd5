#include <cmath>
#include <numeric>

#include "kernels/backends.h"
#include "kernels/selftest/rig.h"
#include "tests/catch.h"

namespace outrider::kernels {
namespace {

// One sequence on a host backend.
class Sampler {
 public:
  Sampler(const std::string& backend, std::vector<float> logits)
      : backend_(backend == "cpu" ? make_cpu_backend(1) : make_reference_backend()), logits_(std::move(logits)) {
    backend_->prepare({.max_rows = 1, .max_runs = 1, .max_outputs = 1, .vocab_size = static_cast<int>(logits_.size())},
                      nullptr);
    StepLayout layout = selftest::fresh_runs({1});
    layout.output_rows = {0};
    backend_->set_step(layout);
  }

  SampleResult draw(const SampleRequest& request) {
    std::vector<float> logits = logits_;
    backend_->sample(logits.data(), std::span(&request, 1));
    return backend_->collect().at(0);
  }

 private:
  std::unique_ptr<Backend> backend_;
  std::vector<float> logits_;
};

std::vector<float> logits_of(std::vector<float> probabilities) {
  for (float& value : probabilities) value = std::log(value) + 2;
  return probabilities;
}

TEST_CASE("tokens are drawn as often as the chain says") {
  struct Example {
    const char* name;
    SampleRequest request;
    std::vector<double> odds;
  };
  const std::vector<Example> examples{
      {"plain", {{.temperature = 1}}, {10, 40, 5, 30, 15}},
      {"temperature", {{.temperature = 0.5F}}, {100, 1600, 25, 900, 225}},
      {"top-k", {{.temperature = 1, .top_k = 3}}, {0, 40, 0, 30, 15}},
      {"top-p", {{.temperature = 1, .top_p = 0.86F}}, {10, 40, 0, 30, 15}},
      {"top-p is of what top-k kept", {{.temperature = 1, .top_k = 3, .top_p = 0.8F}}, {0, 40, 0, 30, 0}},
      {"top-p comes before temperature", {{.temperature = 0.5F, .top_p = 0.8F}}, {0, 1600, 0, 900, 225}},
      {"min-p", {{.temperature = 1, .min_p = 0.3F}}, {0, 40, 0, 30, 15}},
      {"bias and ban", {{.temperature = 1}, {{1, -INFINITY}, {2, std::log(4.0F)}}}, {10, 0, 20, 30, 15}},
      {"counts",
       {{.temperature = 1, .frequency_penalty = std::log(2.0F), .presence_penalty = std::log(5.0F)},
        {{1, 0, 2}, {3, 0, 1}}},
       {10, 2, 5, 3, 15}},
  };
  constexpr int kDraws = 5000;
  const std::string backend = GENERATE("reference", "cpu");
  Sampler sampler(backend, logits_of({0.10F, 0.40F, 0.05F, 0.30F, 0.15F}));
  for (Example example : examples) {
    std::vector<int> counts(example.odds.size());
    for (int i = 0; i < kDraws; ++i) {
      // Seeds and draws must each be independent of their neighbours.
      example.request.settings.seed = i % 50;
      example.request.settings.draw = i / 50;
      ++counts.at(sampler.draw(example.request).chosen.token);
    }
    const double total = std::accumulate(example.odds.begin(), example.odds.end(), 0.0);
    for (size_t token = 0; token < counts.size(); ++token) {
      CAPTURE(backend, example.name, token);
      const double chance = example.odds[token] / total;
      CHECK(std::abs(counts[token] - kDraws * chance) <= 4 * std::sqrt(kDraws * chance * (1 - chance)));
    }
  }
}

TEST_CASE("the repeat penalty lowers logits of either sign, and counts the token just sampled") {
  const std::string backend = GENERATE("reference", "cpu");
  for (const std::vector<float>& logits : {std::vector<float>{3, 2}, std::vector<float>{-2, -3}}) {
    Sampler sampler(backend, logits);
    CHECK(sampler.draw({{.repeat_penalty = 2}, {{0, 0, 1}}}).chosen.token == 1);
    CHECK(sampler.draw({{.repeat_penalty = 2}}).chosen.token == 0);
    CHECK(sampler.draw({{.repeat_penalty = 2, .count_last_sampled = true}}).chosen.token == 1);
  }
}

TEST_CASE("log-probabilities are the model's own, whatever the bias") {
  Sampler sampler(GENERATE("reference", "cpu"), logits_of({0.2F, 0.5F, 0.3F}));
  const SampleResult result = sampler.draw({{.num_top_logprobs = 2}, {{0, 5}}});
  CHECK(result.chosen.token == 0);
  CHECK(result.chosen.logprob == Approx(std::log(0.2)));
  REQUIRE(result.top.size() == 2);
  CHECK(result.top[0].token == 1);
  CHECK(result.top[1].logprob == Approx(std::log(0.3)));
}

TEST_CASE("extreme logits and settings still give a token") {
  const std::string backend = GENERATE("reference", "cpu");
  const SampleSettings filtered{.temperature = 1, .top_p = 0.5F, .num_top_logprobs = 2};
  CHECK(Sampler(backend, {NAN, NAN, NAN}).draw({filtered}).chosen.token == 0);
  CHECK(Sampler(backend, {1, INFINITY, INFINITY}).draw({filtered}).chosen.token == 1);
  Sampler sampler(backend, {1, NAN, 2});
  CHECK(sampler.draw({filtered, {{0, -INFINITY}, {2, -INFINITY}}}).chosen.token == 0);
  CHECK(sampler.draw({{.temperature = 1e-40F}}).chosen.token == 2);
  CHECK(sampler.draw({{.temperature = 9, .top_p = -1}}).chosen.token == 2);
  CHECK(sampler.draw({{.temperature = 9, .min_p = 7}}).chosen.token == 2);
  CHECK(sampler.draw({{.temperature = 3e38F}, {{0, -INFINITY}}}).chosen.token == 2);
}

}  // namespace
}  // namespace outrider::kernels
