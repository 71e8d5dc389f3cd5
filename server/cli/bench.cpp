// outrider bench
#include <cstdlib>
#include <iostream>

#include "config/engine_flags.h"
#include "config/words.h"
#include "server/cli/bench_run.h"
#include "server/cli/commands.h"
#include "server/cli/model_source.h"

namespace outrider::cli {

int run_bench(const std::vector<std::string>& arguments) {
  constexpr int kMaxTokens = 1 << 24;
  constexpr int kMaxClients = 4096;
  config::EngineSettings settings;
  BenchOptions options;
  config::FlagSet flags("outrider bench", "Measure a model's prefill and decode rates on random tokens.");
  flags.add_integers("--prompts", "Prompt lengths for one client (default 714 5614 16814; 0 for none)",
                     options.prompt_tokens, 0, kMaxTokens);
  flags.add_integers("--clients", "Numbers of clients at once (default 8 32; 0 for none)", options.client_counts, 0,
                     kMaxClients);
  flags.add_integer("--client-prompt", "Each of those clients' prompt length (default 512)",
                    options.client_prompt_tokens, 1, kMaxTokens);
  flags.add_integer("--n-predict", "Tokens to generate for each prompt (default 512)", options.num_predict, 2,
                    kMaxTokens);
  flags.add_switch("--profile", "Also time single steps, and each kernel in them", options.profile);
  std::string variants;
  flags.add_text("--variants", "LIST", "Profile again under each of these CUDA tunings, with spaces between", variants);
  flags.add_switch("--json", "Print one JSON object a line", options.json);
  config::add_engine_flags(flags, settings);
  if (const std::optional<int> status = config::parse_flags(flags, arguments)) return *status;
  for (const std::string& note : flags.notes()) std::cerr << note << '\n';

  std::erase(options.prompt_tokens, 0);
  std::erase(options.client_counts, 0);
  for (const std::string_view variant : config::split_words(variants)) options.variants.emplace_back(variant);
  options.profile = options.profile || !options.variants.empty();
  resolve_model_path(settings);
  bench(settings, options, std::cout);
  return EXIT_SUCCESS;
}

}  // namespace outrider::cli
