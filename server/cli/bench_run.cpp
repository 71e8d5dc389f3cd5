#include "server/cli/bench_run.h"

#include <algorithm>
#include <climits>
#include <cstdlib>
#include <functional>
#include <random>
#include <stdexcept>

#include "engine/concat.h"
#include "engine/scheduler/channel.h"
#include "engine/scheduler/job.h"
#include "engine/scheduler/rehearsal.h"
#include "server/cli/bench_limits.h"
#include "server/cli/bench_report.h"
#include "speculative/drafters.h"
#include "speculative/policy_setup.h"

namespace outrider::cli {
namespace {

using namespace engine;

constexpr int kWarmUpPromptTokens = 16;
constexpr double kStepTimingSeconds = 0.2;
constexpr int kMaxTimedSteps = 100;

// What chat models commonly recommend.
SamplingParams bench_sampling() { return {.temperature = 0.7F, .top_k = 20, .top_p = 0.8F, .min_p = 0, .seed = 0}; }

int largest(const std::vector<int>& values) { return values.empty() ? 0 : std::ranges::max(values); }

// Enough that nothing is pre-empted.
int needed_context_tokens(const BenchOptions& options) {
  const auto whole_pages = [&](int prompt_tokens) {
    return round_up(static_cast<size_t>(prompt_tokens) + options.num_predict, kernels::kPageTokens);
  };
  const size_t num_tokens = std::max(whole_pages(std::max(largest(options.prompt_tokens), kWarmUpPromptTokens)),
                                     largest(options.client_counts) * whole_pages(options.client_prompt_tokens));
  return static_cast<int>(std::min<size_t>(num_tokens, INT_MAX));
}

void check_room(const BenchOptions& options, int context_tokens, int max_sequences) {
  const int needed_tokens = needed_context_tokens(options);
  if (std::cmp_less(round_up(context_tokens, kernels::kPageTokens), needed_tokens) ||
      context_tokens < largest(options.prompt_tokens) + options.num_predict) {
    throw SettingsError(concat("these tests need -c ", needed_tokens, "; leave -c out, or ask for shorter ones"));
  }
  if (max_sequences < largest(options.client_counts)) {
    throw SettingsError(concat("--clients ", largest(options.client_counts), " needs as much of -np, -b and -ub"));
  }
}

double limit_seconds(const LoadedModel& model, const kernels::DeviceInfo& device, StepShape shape) {
  return least_seconds(step_cost(model.description, model.plan, shape), device);
}

// Rates through the engine, by the reader's clock. Every instance sends the same prompts.
class RateBench {
 public:
  // With drafting, `plain_results` are what another instance measured without it.
  RateBench(const std::shared_ptr<LoadedModel>& model, Drafting drafting, std::vector<RateResult> plain_results,
            BenchReport& report)
      : model_(*model),
        device_(model->backend->info()),
        engine_(start_engine(model, nullptr, std::move(drafting))),
        plain_results_(std::move(plain_results)),
        report_(report) {
    run_clients(1, kWarmUpPromptTokens, 2);
  }

  std::vector<RateResult> run(const BenchOptions& options) {
    for (const int prompt_tokens : options.prompt_tokens) single(prompt_tokens, options.num_predict);
    for (const int num_clients : options.client_counts)
      batch(num_clients, options.client_prompt_tokens, options.num_predict);
    return results_;
  }

 private:
  void single(int prompt_tokens, int num_predict) {
    const Timing timing = run_clients(1, prompt_tokens, num_predict);
    add("prefill", 1, prompt_tokens, prompt_tokens, timing.all_started_seconds, limit({1, prompt_tokens}));
    add("decode", 1, prompt_tokens, num_predict - 1, timing.total_seconds - timing.all_started_seconds,
        (num_predict - 1) * limit({1, 1, prompt_tokens + num_predict / 2}));
  }

  // "batch" is all output over the whole time, prompts included; "batch_decode" is the time when all were decoding.
  void batch(int num_clients, int prompt_tokens, int num_predict) {
    const Timing timing = run_clients(num_clients, prompt_tokens, num_predict);
    const double step_seconds = limit({num_clients, 1, prompt_tokens + num_predict / 2});
    add("batch", num_clients, prompt_tokens, static_cast<double>(num_clients) * num_predict, timing.total_seconds,
        limit({num_clients, prompt_tokens}) + (num_predict - 1) * step_seconds);
    add("batch_decode", num_clients, prompt_tokens, timing.num_steady_tokens, timing.steady_seconds,
        timing.num_steady_tokens * step_seconds / num_clients);
  }

  struct Timing {
    double all_started_seconds = 0;  // until every client had a token
    double total_seconds = 0;
    double steady_seconds = 0;  // from then until the first client finished
    int num_steady_tokens = 0;
  };

  [[nodiscard]] double limit(StepShape shape) const { return limit_seconds(model_, device_, shape); }

  void add(const char* test, int num_clients, int prompt_tokens, double num_tokens, double seconds, double least) {
    if (num_tokens == 0 || seconds <= 0) return;
    RateResult& result = results_.emplace_back(RateResult{test, num_clients, prompt_tokens, num_tokens / seconds});
    if (model_.drafter) {
      result.drafts = compare_with_plain(result);
    } else if (least > 0) {
      result.limit_tokens_per_second = num_tokens / least;
    }
    report_.add(result);
  }

  // For the clients that ran last.
  [[nodiscard]] DraftResult compare_with_plain(const RateResult& result) const {
    const auto plain = std::ranges::find_if(plain_results_, [&](const RateResult& other) {
      return other.test == result.test && other.num_clients == result.num_clients &&
             other.prompt_tokens == result.prompt_tokens;
    });
    const DraftStats now = engine_->stats().drafts;
    const auto num_drafts = static_cast<double>(now.by_length.num_tokens() - earlier_drafts_.by_length.num_tokens());
    const auto num_accepted =
        static_cast<double>(now.by_accepted.num_tokens() - earlier_drafts_.by_accepted.num_tokens());
    const auto num_rounds =
        static_cast<double>(now.by_length.num_reaching(0) - earlier_drafts_.by_length.num_reaching(0));
    return {plain == plain_results_.end() ? 0 : plain->tokens_per_second, num_accepted / std::max(num_drafts, 1.0),
            num_drafts / std::max(num_rounds, 1.0)};
  }

  Request random_request(int prompt_tokens, int num_predict) {
    Request request{
        .max_new_tokens = num_predict, .sampling = bench_sampling(), .ignore_end_tokens = true, .cache_prompt = false};
    for (const config::AdapterSetting& adapter : model_.info.adapters) request.adapter_scales.push_back(adapter.scale);
    std::uniform_int_distribution<TokenId> any_token(0, model_.info.vocab_size - 1);
    for (int i = 0; i < prompt_tokens; ++i) request.prompt.push_back(any_token(random_));
    return request;
  }

  Timing run_clients(int num_clients, int prompt_tokens, int num_predict) {
    std::vector<Request> requests(num_clients);
    std::ranges::generate(requests, [&] { return random_request(prompt_tokens, num_predict); });
    earlier_drafts_ = engine_->stats().drafts;
    Doorbell doorbell;
    std::vector<std::unique_ptr<Generation>> generations;
    const Clock::time_point start = Clock::now();
    for (Request& request : requests)
      generations.push_back(engine_->submit(std::move(request), [&] { doorbell.ring(); }));

    Timing timing;
    std::vector<bool> has_started(num_clients);
    std::optional<EngineStats> when_all_started;
    for (int num_finished = 0; num_finished < num_clients;) {
      while (!doorbell.answer()) doorbell.wait();
      const bool was_steady = when_all_started && num_finished == 0;
      for (int client = 0; client < num_clients; ++client) {
        const Output output = generations[client]->take();
        if (!output.tokens.empty()) has_started[client] = true;
        if (output.finish && output.finish->reason == FinishReason::kError) {
          throw std::runtime_error(output.finish->detail);
        }
        if (output.finish) ++num_finished;
      }
      timing.total_seconds = seconds_between(start, Clock::now());
      if (was_steady) {
        // The engine counts whole steps, where a reader could look between one step's deliveries.
        const EngineStats stats = engine_->stats();
        timing.steady_seconds = stats.generation_seconds - when_all_started->generation_seconds;
        timing.num_steady_tokens =
            static_cast<int>(stats.num_generated_tokens - when_all_started->num_generated_tokens);
      } else if (!when_all_started && std::ranges::count(has_started, false) == 0) {
        timing.all_started_seconds = timing.total_seconds;
        when_all_started = engine_->stats();
      }
    }
    return timing;
  }

  const LoadedModel& model_;
  kernels::DeviceInfo device_;
  std::unique_ptr<Engine> engine_;
  std::vector<RateResult> plain_results_;
  std::vector<RateResult> results_;
  DraftStats earlier_drafts_;
  BenchReport& report_;
  std::mt19937 random_;
};

// `run` runs that many of whatever is profiled, and waits for them.
ProfileResult profile(LoadedModel& model, const char* test, StepShape shape, const std::function<void(int)>& run) {
  const auto mean_seconds = [&](int num_steps) {
    const Clock::time_point start = Clock::now();
    run(num_steps);
    return seconds_between(start, Clock::now()) / num_steps;
  };
  run(1);  // it may record a graph
  const double num_steps = std::clamp<double>(kStepTimingSeconds / mean_seconds(1), 2, kMaxTimedSteps);
  ProfileResult result{.test = test,
                       .num_rows = shape.num_runs * shape.rows_per_run + shape.num_drafts,
                       .cached_tokens = shape.first_position,
                       .step_seconds = mean_seconds(static_cast<int>(num_steps)),
                       .kernels = model.backend->profile([&] { run(1); })};
  std::ranges::stable_sort(result.kernels, std::greater(), &kernels::KernelTime::seconds);
  return result;
}

ProfileResult profile_step(LoadedModel& model, StepShape shape) {
  const Rehearsal rehearsal(shape, bench_sampling(), model.info.vocab_size, model.caches);
  const char* test = shape.num_drafts > 0 ? "verify" : shape.rows_per_run > 1 ? "prefill" : "decode";
  ProfileResult result = profile(model, test, shape, [&](int num_steps) { rehearsal.run(model.stepper, num_steps); });
  result.limit_seconds = limit_seconds(model, model.backend->info(), shape);
  return result;
}

// Verification alone, the drafter's passes alone, and then both. `shape` is that of a plain decode step.
void profile_round(LoadedModel& model, StepShape shape, int length, BenchReport& report) {
  const kernels::StepLimits& limits = model.plan.limits;
  shape.num_drafts = std::min(shape.num_runs * length, limits.max_outputs - shape.num_runs);
  if (shape.num_drafts == 0) return;
  report.add(profile_step(model, shape));
  const Rehearsal rehearsal(shape, bench_sampling(), model.info.vocab_size, model.caches);
  if (model.drafter->info().is_on_device) {
    report.add(profile(model, "draft", shape, [&](int num_steps) {
      for (int i = 0; i < num_steps; ++i) rehearsal.draft(*model.drafter);
      static_cast<void>(model.backend->read_drafts(0));
    }));
  }
  report.add(profile(model, "round", shape, [&](int num_steps) {
    for (int i = 0; i < num_steps; ++i) {
      rehearsal.draft(*model.drafter);
      rehearsal.run(model.stepper, 1);
    }
  }));
}

std::vector<StepShape> profiled_shapes(const BenchOptions& options, const kernels::StepLimits& limits) {
  std::vector<StepShape> shapes;
  const std::vector<int>& prompts = options.prompt_tokens;
  if (!prompts.empty()) shapes.push_back({1, 1, prompts.front()});
  if (!prompts.empty() && prompts.back() != prompts.front()) shapes.push_back({1, 1, prompts.back()});
  for (const int num_clients : options.client_counts) {
    shapes.push_back({num_clients, 1, options.client_prompt_tokens + options.num_predict / 2});
  }
  const int chunk_rows = std::min(limits.max_rows, limits.max_context_tokens);
  shapes.push_back({1, chunk_rows, 0});
  // The longest prompt's last chunk shows what attention costs.
  if (largest(prompts) >= 2 * chunk_rows)
    shapes.push_back({1, chunk_rows, (largest(prompts) / chunk_rows - 1) * chunk_rows});
  return shapes;
}

// The backend reads its tuning when it is prepared. No other thread runs, so the environment may change.
void under_each_variant(LoadedModel& model, const BenchOptions& options, BenchReport& report,
                        const std::function<void()>& work) {
  constexpr const char* kVariable = "OUTRIDER_CUDA_TUNING";
  const char* given = std::getenv(kVariable);
  const std::string usual = given != nullptr ? given : "";
  work();
  for (const std::string& variant : options.variants) {
    report.begin_variant(variant);
    setenv(kVariable, concat(usual, ",", variant).c_str(), /*replace=*/1);
    model.backend->prepare(model.plan.limits, model.main.workspace.data());
    work();
  }
  setenv(kVariable, usual.c_str(), /*replace=*/1);
}

}  // namespace

void bench(config::EngineSettings settings, const BenchOptions& options, std::ostream& out) {
  // A profile's prefill step should be a full one, however short the prompts.
  const int full_step_tokens = std::max(kGpuStepRows, settings.micro_batch_tokens);
  if (settings.context_tokens == 0)
    settings.context_tokens = std::max(needed_context_tokens(options), full_step_tokens);
  if (settings.max_sequences == 0) settings.max_sequences = std::max(largest(options.client_counts), 1);
  if (!settings.memory.snapshots_per_sequence) settings.memory.snapshots_per_sequence = 0;  // no prompt is reused
  check_room(options, settings.context_tokens, settings.max_sequences);

  // The plain figures come from a load without the drafter, since its upkeep is part of every step.
  bool has_drafter = false;
  const auto only_look = [&](const auto&... arguments) {
    has_drafter = speculative::find_drafter(arguments...) != nullptr;
    return std::unique_ptr<DrafterSource>();
  };
  std::shared_ptr<LoadedModel> model = load_model(settings, {only_look});
  check_room(options, model->info.context_tokens, model->info.max_sequences);
  BenchReport report(out, options.json);
  report.begin(model->info, model->backend->info());
  std::vector<RateResult> plain_results = RateBench(model, {}, {}, report).run(options);
  const std::vector<StepShape> shapes =
      options.profile ? profiled_shapes(options, model->plan.limits) : std::vector<StepShape>();
  under_each_variant(*model, options, report, [&] {
    for (const StepShape shape : shapes) report.add(profile_step(*model, shape));
  });
  if (!has_drafter) return;

  model.reset();
  model = load_model(settings, {speculative::find_drafter});
  Drafting drafting = speculative::prepare_drafting(*model, settings.draft);
  report.begin_drafting(model->drafter->info());
  RateBench(model, std::move(drafting), std::move(plain_results), report).run(options);
  const int length = std::min({settings.draft.n_max.value_or(config::DraftSettings::kFixedLength),
                               model->drafter->info().max_drafts, options.num_predict / 2 - 1});
  under_each_variant(*model, options, report, [&] {
    for (const StepShape shape : shapes) {
      report.add(profile_step(*model, shape));
      if (shape.rows_per_run == 1) profile_round(*model, shape, length, report);
    }
  });
}

}  // namespace outrider::cli
