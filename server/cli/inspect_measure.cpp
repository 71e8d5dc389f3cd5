// outrider inspect measure: the sweep and its table.
#include <spdlog/fmt/fmt.h>

#include <algorithm>
#include <cstdlib>
#include <iostream>

#include "server/cli/inspect_point.h"
#include "server/cli/model_source.h"
#include "speculative/drafters.h"

namespace outrider::cli {
namespace {

// Among numbers of layers.
constexpr int kFittedLayers = -1;
constexpr int kHalfOfLayers = -2;

constexpr std::string_view kPointRow = "{:>6}{:>9}  {:<9}{:>13}{:>14}{:>10}{:>9}  {}\n";

struct Sweep {
  std::vector<int> layers;
  std::vector<int> contexts;
  int time_limit_seconds = 600;
  bool is_child = false;  // of another sweep, which wants the last of each list
};

int read_swept_layers(const config::FlagValue& item) {
  if (item.word() == "all") return config::kMaxCount;
  if (item.word() == "half") return kHalfOfLayers;
  if (item.word() == "auto") return kFittedLayers;
  if (item.try_integer().value_or(-1) < 0) item.expect("numbers of layers, all, half or auto");
  return item.integer(0);
}

int read_swept_context(const config::FlagValue& item) {
  constexpr int kMaxKibitokens = 1 << 16;
  const std::string word = item.word();
  if (word == "auto") return 0;
  if (!word.ends_with('k')) return item.integer(0);
  return 1024 * item.with_text(word.substr(0, word.size() - 1)).integer(1, kMaxKibitokens);
}

void add_sweep_flags(config::FlagSet& flags, Sweep& sweep) {
  const auto add_list = [&](std::string_view name, const char* help, std::vector<int>& values, auto read) {
    const auto store = [&values, read](const config::FlagValue& list) {
      if (list.items().empty()) list.expect("one or more values");
      for (const config::FlagValue& item : list.items()) values.push_back(read(item));
    };
    flags.add({name, "N...", "", help, store}).adds_up = true;
  };
  flags.begin_section("Set by inspect measure for its children", /*is_hidden=*/true);
  flags.add_switch("--as-child", "Go to the peak of one point, and report to the parent", sweep.is_child);
  flags.begin_section("Sweep");
  add_list("--layers", "Layers on the GPU: numbers, all, half or auto (default: -ngl, or else all,half,0)",
           sweep.layers, read_swept_layers);
  add_list("--contexts", "Contexts, such as 4096,128k or auto (default: -c, or else 4k,32k)", sweep.contexts,
           read_swept_context);
  flags.add_integer("--time-limit", "Seconds for one point (default 600)", sweep.time_limit_seconds, 1);
}

config::EngineSettings settings_at(config::EngineSettings settings, int layers, int context_tokens) {
  settings.num_gpu_layers = layers == kFittedLayers ? std::nullopt : std::optional(layers);
  settings.context_tokens = context_tokens;
  return settings;
}

// It requires a GPU if any point does.
engine::Machine describe_for_sweep(config::EngineSettings settings, const std::vector<int>& layers) {
  if (!layers.empty()) {
    settings.num_gpu_layers = std::ranges::count(layers, kFittedLayers) > 0 ? std::nullopt : std::optional(0);
    if (std::ranges::any_of(layers, [](int count) { return count != 0 && count != kFittedLayers; })) {
      settings.num_gpu_layers = 1;
    }
  }
  return engine::describe_machine(settings, engine::GpuCheck::kRun);
}

// Fills in the defaults, and leaves only numbers and kFittedLayers, each once.
void complete_sweep(Sweep& sweep, const config::EngineSettings& settings, const engine::Machine& machine) {
  if (sweep.layers.empty() && settings.num_gpu_layers) sweep.layers = {*settings.num_gpu_layers};
  if (sweep.layers.empty())
    sweep.layers = machine.gpu ? std::vector{config::kMaxCount, kHalfOfLayers, 0} : std::vector{0};
  if (sweep.contexts.empty() && settings.context_tokens > 0) sweep.contexts = {settings.context_tokens};
  if (sweep.contexts.empty()) sweep.contexts = {4096, 32768};
  const int num_layers = engine::make_forecast(settings, machine, {}).num_layers;
  std::vector<int> counts;
  for (const int layers : sweep.layers) {
    const int count = layers == kHalfOfLayers ? num_layers / 2 : std::min(layers, num_layers);
    if (std::ranges::count(counts, count) == 0) counts.push_back(count);
  }
  sweep.layers = counts;
}

// `arguments` are the sweep's own.
PointResult run_point(const config::EngineSettings& settings, const engine::Machine& machine, const PointMeter& meter,
                      std::vector<std::string> arguments) {
  const bool is_cpu_only = settings.num_gpu_layers == 0;
  const engine::Forecast forecast = engine::make_forecast(
      settings, is_cpu_only ? engine::describe_machine(settings, engine::GpuCheck::kRun) : machine,
      speculative::find_drafter);
  PointResult result{forecast.num_gpu_layers, forecast.context_tokens};
  if (!forecast.refusal.empty()) {
    result.status = PointResult::Status::kSkipped;
    result.cause = forecast.refusal;
    return result;
  }
  arguments.insert(arguments.begin(), {"inspect", "measure"});
  arguments.insert(arguments.end(), {"--as-child", "--layers",
                                     settings.num_gpu_layers ? std::to_string(*settings.num_gpu_layers) : "auto",
                                     "--contexts", std::to_string(settings.context_tokens)});
  meter.measure(arguments, result);
  return result;
}

bool is_bad_point(const PointResult& point) {
  return point.status == PointResult::Status::kFailed || std::ranges::any_of(point.pools, &PoolMeasurement::is_under);
}

void print_sizes(std::ostream& out, std::string_view title, const std::map<std::string, size_t>& sizes) {
  if (sizes.empty()) return;
  out << fmt::format("{:17}{}:", "", title);
  for (const auto& [name, num_bytes] : sizes) out << ' ' << name << '=' << mebibyte_text(num_bytes);
  out << '\n';
}

void print_point(std::ostream& out, const PointResult& point) {
  if (point.status == PointResult::Status::kMeasured) {
    for (const PoolMeasurement& pool : point.pools) {
      const std::string over = pool.is_under() ? "-" + mebibyte_text(pool.measured_bytes - pool.planned_bytes)
                                               : mebibyte_text(pool.planned_bytes - pool.measured_bytes);
      out << fmt::format(kPointRow, point.num_gpu_layers, point.context_tokens, pool.name,
                         mebibyte_text(pool.planned_bytes), mebibyte_text(pool.measured_bytes), over,
                         fmt::format("{:.1f}", point.seconds), pool.verdict());
    }
  } else {
    out << fmt::format("{:>6}{:>9}  {}: {}\n", point.num_gpu_layers, point.context_tokens,
                       point.status == PointResult::Status::kSkipped ? "skipped" : "failed", point.cause);
  }
  for (const PoolMeasurement& pool : point.pools) {
    if (pool.verdict() != std::string_view("ok")) print_sizes(out, "plan of " + pool.name, pool.planned_by_purpose);
  }
  print_sizes(out, "gauges", point.readings);
  out.flush();
  if (is_bad_point(point)) std::cerr << "The child's log:\n" << point.log;
}

}  // namespace

int run_inspect_measure(const std::vector<std::string>& arguments) {
  InspectSettings settings;
  Sweep sweep;
  config::FlagSet flags("outrider inspect measure", "Compare the plan with the peaks of child processes.");
  add_sweep_flags(flags, sweep);
  if (const std::optional<int> status = parse_inspect_flags(flags, arguments, settings)) return *status;
  resolve_model_path(settings.engine);
  drop_unused_pooling(settings.engine, settings.server.embeddings);
  if (sweep.is_child) {
    if (sweep.layers.empty() || sweep.contexts.empty()) throw config::UsageError("--as-child is not for users");
    settings.engine = settings_at(settings.engine, sweep.layers.back(), sweep.contexts.back());
    run_point_here(settings);
  }

  const engine::Machine machine = describe_for_sweep(settings.engine, sweep.layers);
  if (!machine.no_gpu_cause.empty()) std::cerr << "Measuring the CPU alone, because " << machine.no_gpu_cause << '\n';
  complete_sweep(sweep, settings.engine, machine);
  const PointMeter meter(machine, std::chrono::seconds(sweep.time_limit_seconds));
  std::ostream& table = settings.json ? std::cerr : std::cout;
  table << fmt::format(kPointRow, "layers", "context", "pool", "planned MiB", "measured MiB", "over", "seconds",
                       "plan");
  std::vector<PointResult> points;
  for (const int layers : sweep.layers) {
    for (const int context_tokens : sweep.contexts) {
      points.push_back(run_point(settings_at(settings.engine, layers, context_tokens), machine, meter, arguments));
      print_point(table, points.back());
    }
  }
  if (settings.json) std::cout << to_json(points) << '\n';

  if (const auto num_bad = std::ranges::count_if(points, is_bad_point); num_bad > 0) {
    throw std::runtime_error(fmt::format("{} of {} points failed, or took more than the plan", num_bad, points.size()));
  }
  if (std::ranges::count(points, PointResult::Status::kMeasured, &PointResult::status) == 0) {
    throw std::runtime_error("nothing was measured, since no point fits");
  }
  return EXIT_SUCCESS;
}

}  // namespace outrider::cli
