// outrider inspect, and its two quick parts.
#include "server/cli/inspect.h"

#include <spdlog/fmt/fmt.h>

#include <algorithm>
#include <cstdlib>
#include <iostream>

#include "engine/machine/pools.h"
#include "kernels/cuda_loader/faults.h"
#include "server/cli/commands.h"
#include "server/cli/model_source.h"
#include "speculative/drafters.h"

namespace outrider::cli {
namespace {

constexpr const char* kInspectUsage = R"(Usage: outrider inspect PART [flags]

  gpu       The driver, whether each GPU runs a kernel, the pools of memory, and what to do about a fault
  plan      What serve would take of each pool, from the model's header alone
  measure   Load the model in child processes, and compare the plan with the peaks

Each takes serve's flags and --json. `outrider inspect PART --help` lists them.
)";

void print_pools(const std::vector<engine::Pool>& pools) {
  constexpr std::string_view kRow = "{:<10}{:>12}{:>14}{:>13}  {}\n";
  std::cout << fmt::format(kRow, "pool", "total MiB", "reserve MiB", "budget MiB", "limited by");
  for (const engine::Pool& pool : pools) {
    std::cout << fmt::format(kRow, pool.name, mebibyte_text(pool.total_bytes), mebibyte_text(pool.reserve_bytes),
                             mebibyte_text(pool.budget_bytes), pool.limited_by);
  }
}

GpuInspection inspect_gpus(const config::MemorySettings& memory) {
  GpuInspection inspection;
  do {
    const int index = static_cast<int>(inspection.probes.size());
    inspection.probes.push_back(kernels::probe_gpu({.gpu_index = index, .system_root = memory.system_root}));
  } while (std::ssize(inspection.probes) < inspection.probes.front().num_gpus);

  const engine::HostMemory host = engine::read_host_memory(memory.system_root);
  std::vector<engine::Pool>& pools = inspection.pools;
  for (const kernels::GpuProbe& probe : inspection.probes) {
    if (probe.fault) continue;
    for (const engine::Pool& pool : engine::make_pools(memory, host, probe.gpu)) {
      if (std::ranges::count(pools, pool.name, &engine::Pool::name) == 0) pools.push_back(pool);
    }
  }
  if (pools.empty()) pools = engine::make_pools(memory, host, std::nullopt);
  return inspection;
}

void print_probe(const kernels::GpuProbe& probe, size_t index) {
  if (const auto& gpu = probe.gpu) {
    std::cout << fmt::format("\nCUDA{}: {}, compute capability {}, {} multiprocessors, {} MiB {}\n", index, gpu->name,
                             kernels::capability_text(gpu->capability), gpu->num_multiprocessors,
                             gpu->total_bytes / config::kMebibyte,
                             gpu->is_integrated ? "shared with the host" : "of its own");
  } else {
    std::cout << (probe.num_gpus == 0 && index == 0 ? "\nNo GPU is usable\n" : fmt::format("\nCUDA{}\n", index));
  }
  if (probe.fault) {
    std::cout << "  fault:  " << probe.fault->cause << "\n  remedy: " << probe.fault->remedy << '\n';
  } else {
    std::cout << "  ran a kernel of " << probe.module.string() << '\n';
  }
}

void print_gpus(const GpuInspection& inspection) {
  const kernels::GpuProbe& first = inspection.probes.front();
  std::cout << "driver: " << kernels::describe_driver(first.driver) << '\n';
  for (const kernels::CudaModule& module : first.modules) {
    std::cout << "module: " << kernels::describe_module(module) << '\n';
  }
  for (size_t i = 0; i < inspection.probes.size(); ++i) print_probe(inspection.probes[i], i);
  std::cout << '\n';
  print_pools(inspection.pools);
}

// A column for each pool.
void print_uses(const std::vector<engine::PoolForecast>& pools) {
  const auto print_row = [&](std::string_view title, const auto& cell_of) {
    std::cout << fmt::format("{:<18}", title);
    for (const engine::PoolForecast& pool : pools) std::cout << fmt::format("{:>12}", cell_of(pool));
    std::cout << '\n';
  };
  print_row("MiB", [](const auto& pool) { return pool.pool.name; });
  std::vector<std::string> printed;
  for (auto listing = pools.rbegin(); listing != pools.rend(); ++listing) {
    for (const engine::MemoryUse& use : listing->uses) {
      if (std::ranges::count(printed, use.purpose) > 0) continue;
      print_row(printed.emplace_back(use.purpose), [&](const auto& pool) {
        const auto found = std::ranges::find(pool.uses, use.purpose, &engine::MemoryUse::purpose);
        return found == pool.uses.end() ? std::string("-") : mebibyte_text(found->num_bytes);
      });
    }
  }
  print_row("planned", [](const auto& pool) { return mebibyte_text(pool.planned_bytes); });
  print_row("budget", [](const auto& pool) { return mebibyte_text(pool.pool.budget_bytes); });
}

void print_forecast(const engine::Forecast& forecast, const engine::Machine& machine) {
  std::cout << fmt::format("{} of {} layers on the GPU", forecast.num_gpu_layers, forecast.num_layers);
  if (machine.gpu) std::cout << " (" << machine.gpu->name << ")";
  if (forecast.num_cpu_expert_layers > 0) {
    std::cout << ", " << forecast.num_cpu_expert_layers << " of them with their experts on the CPU";
  }
  std::cout << fmt::format("\ncontext {} tokens, {} sequences, {} rows a step, {} snapshots\n\n",
                           forecast.context_tokens, forecast.max_sequences, forecast.step_rows, forecast.num_snapshots);
  print_uses(forecast.pools);
  std::cout << '\n';
  print_pools(machine.pools);
  if (!machine.no_gpu_cause.empty()) std::cout << "\nThe CPU would serve, because " << machine.no_gpu_cause << '\n';
}

// A question about memory should not start a download of many gigabytes.
void resolve_cached_model_path(config::EngineSettings& settings) {
  check_model_source(settings);
  setenv("HF_HUB_OFFLINE", "1", /*overwrite=*/1);
  try {
    resolve_model_path(settings);
  } catch (const std::runtime_error& error) {
    throw std::runtime_error(std::string("inspect plan works offline, so run `outrider fetch` first: ") + error.what());
  }
}

}  // namespace

std::string mebibyte_text(size_t num_bytes) {
  return fmt::format("{:.1f}", static_cast<double>(num_bytes) / config::kMebibyte);
}

std::optional<int> parse_inspect_flags(config::FlagSet& flags, const std::vector<std::string>& arguments,
                                       InspectSettings& settings) {
  flags.add_switch("--json", "Print one JSON object", settings.json);
  config::add_serve_flags(flags, settings.engine, settings.server);
  return config::parse_flags(flags, arguments);
}

int run_inspect_gpu(const std::vector<std::string>& arguments) {
  InspectSettings settings;
  config::FlagSet flags("outrider inspect gpu", "Try each GPU with a kernel, and show the driver and the pools.");
  if (const std::optional<int> status = parse_inspect_flags(flags, arguments, settings)) return *status;
  const GpuInspection inspection = inspect_gpus(settings.engine.memory);
  if (settings.json) {
    std::cout << to_json(inspection) << '\n';
  } else {
    print_gpus(inspection);
  }
  // A machine with no trace of a driver is not at fault, unless -ngl asks for a GPU.
  const kernels::DriverFacts& driver = inspection.probes.front().driver;
  const bool expects_gpu =
      !driver.kernel_version.empty() || !driver.library_path.empty() || settings.engine.num_gpu_layers > 0;
  const bool has_fault = std::ranges::any_of(inspection.probes, [](const auto& probe) { return !!probe.fault; });
  return expects_gpu && has_fault ? EXIT_FAILURE : EXIT_SUCCESS;
}

int run_inspect_plan(const std::vector<std::string>& arguments) {
  InspectSettings settings;
  config::FlagSet flags("outrider inspect plan", "Show what serve would take of each pool, from the model's header.");
  if (const std::optional<int> status = parse_inspect_flags(flags, arguments, settings)) return *status;
  resolve_cached_model_path(settings.engine);
  drop_unused_pooling(settings.engine, settings.server.embeddings);
  const engine::Machine machine = engine::describe_machine(settings.engine, engine::GpuCheck::kAsk);
  const engine::Forecast forecast = engine::make_forecast(settings.engine, machine, speculative::find_drafter);
  if (settings.json) {
    std::cout << to_json(forecast, machine) << '\n';
  } else {
    print_forecast(forecast, machine);
  }
  if (!forecast.refusal.empty()) throw engine::SettingsError(forecast.refusal);
  return EXIT_SUCCESS;
}

int run_inspect(const std::vector<std::string>& arguments) {
  const std::string part = arguments.empty() ? "" : arguments.front();
  const std::vector<std::string> rest(arguments.begin() + (arguments.empty() ? 0 : 1), arguments.end());
  if (part == "gpu") return run_inspect_gpu(rest);
  if (part == "plan") return run_inspect_plan(rest);
  if (part == "measure") return run_inspect_measure(rest);
  const bool wants_help = part == "help" || part == "--help" || part == "-h";
  if (!wants_help) std::cerr << "error: inspect must be followed by gpu, plan or measure\n\n";
  (wants_help ? std::cout : std::cerr) << kInspectUsage;
  return wants_help ? EXIT_SUCCESS : config::kUsageError;
}

}  // namespace outrider::cli
