// outrider bench
#include <CLI/CLI.hpp>
#include <cstdlib>
#include <iostream>

#include "config/engine_flags.h"
#include "server/cli/bench_run.h"
#include "server/cli/commands.h"
#include "server/cli/model_source.h"

namespace outrider::cli {

int run_bench(const std::vector<std::string>& arguments) {
  constexpr int kMaxTokens = 1 << 24;
  constexpr int kMaxClients = 4096;
  config::EngineSettings settings;
  BenchOptions options;
  CLI::App app("Measure a model's prefill and decode rates on random tokens.", "outrider bench");
  config::add_engine_flags(app, settings);
  app.add_option("--prompts", options.prompt_tokens,
                 "Prompt lengths for one client (default 714 5614 16814; 0 for none)")
      ->type_name("N")
      ->check(CLI::Range(0, kMaxTokens).description(""));
  app.add_option("--clients", options.client_counts, "Numbers of clients at once (default 8 32; 0 for none)")
      ->type_name("N")
      ->check(CLI::Range(0, kMaxClients).description(""));
  app.add_option("--client-prompt", options.client_prompt_tokens, "Each of those clients' prompt length (default 512)")
      ->type_name("N")
      ->check(CLI::Range(1, kMaxTokens).description(""));
  app.add_option("--n-predict", options.num_predict, "Tokens to generate for each prompt (default 512)")
      ->type_name("N")
      ->check(CLI::Range(2, kMaxTokens).description(""));
  app.add_flag("--profile", options.profile, "Also time single steps, and each kernel in them");
  app.add_flag("--json", options.json, "Print one JSON object a line");
  if (const std::optional<int> status = config::parse_flags(app, arguments)) return *status;

  std::erase(options.prompt_tokens, 0);
  std::erase(options.client_counts, 0);
  resolve_model_path(settings);
  bench(settings, options, std::cout);
  return EXIT_SUCCESS;
}

}  // namespace outrider::cli
