#include <spdlog/sinks/stdout_color_sinks.h>
#include <spdlog/spdlog.h>

#include <algorithm>
#include <array>
#include <cstdlib>
#include <iostream>
#include <string_view>

#include "config/flag_set.h"
#include "server/cli/commands.h"
#include "server/cli/failure.h"

namespace outrider::cli {
namespace {

struct Command {
  std::string_view name;
  std::string_view summary;
  int (*run)(const std::vector<std::string>&);
};

constexpr auto kCommands = std::to_array<Command>({
    {"serve", "Serve a model over HTTP; also meant by a first argument that is a flag", run_serve},
    {"chat", "Chat in the terminal, with a model file or a running server", run_chat},
    {"fetch", "Download a model without serving it", run_fetch},
    {"inspect", "Try the GPUs, show what a model would take of memory, or measure it", run_inspect},
    {"bench", "Measure a model's prefill and decode rates", run_bench},
    {"perplexity", "Measure a model's perplexity on a text, or its KL divergence from another", run_perplexity},
    {"quantize", "Make a quantised GGUF file from a 16-bit model", run_quantize},
    {"selftest", "Compare every kernel of every device with the reference", run_selftest},
});

void print_commands(std::ostream& out) {
  out << "Usage: outrider COMMAND [flags]\n\n";
  for (const Command& command : kCommands) out << fmt::format("  {:<12}{}\n", command.name, command.summary);
  out << "\n`outrider COMMAND --help` lists a command's flags.\n";
}

int run(const std::vector<std::string>& arguments) {
  if (arguments.empty()) {
    if (config::environment_has_settings()) return run_serve(arguments);  // as containers start llama-server
    print_commands(std::cerr);
    return config::kUsageError;
  }
  const std::string& first = arguments.front();
  if (first == "help" || first == "--help" || first == "-h") {
    print_commands(std::cout);
    std::cout << '\n';
    return run_serve({"--help"});
  }
  if (first.starts_with('-')) return run_serve(arguments);
  const auto* command = std::ranges::find(kCommands, first, &Command::name);
  if (command != kCommands.end()) return command->run({arguments.begin() + 1, arguments.end()});
  std::cerr << "error: unknown command \"" << first << "\"\n\n";
  print_commands(std::cerr);
  return config::kUsageError;
}

}  // namespace
}  // namespace outrider::cli

int main(int argc, char** argv) {
  try {
    spdlog::set_default_logger(spdlog::stderr_color_mt("outrider"));
    spdlog::set_pattern("%Y-%m-%d %H:%M:%S.%e %^%l%$: %v");
    return outrider::cli::run({argv + 1, argv + argc});
  } catch (const std::exception& error) {
    std::cerr << "error: " << outrider::cli::describe_failure(error) << '\n';
    return EXIT_FAILURE;
  }
}
