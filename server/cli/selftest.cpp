#include "kernels/selftest/selftest.h"

#include <CLI/CLI.hpp>
#include <cstdlib>
#include <iostream>
#include <random>

#include "config/engine_flags.h"
#include "server/cli/commands.h"

namespace outrider::cli {

int run_selftest(const std::vector<std::string>& arguments) {
  namespace selftest = kernels::selftest;
  selftest::Options options{.seed = std::random_device()()};
  bool only_lists = false;
  CLI::App app("Compare every op of every backend that is present with the reference.", "outrider selftest");
  app.add_option("--seed", options.seed, "Seed of the test data (default: a new one, which is printed)");
  app.add_option("--backend", options.backend, "Only this one, which must be present: cuda, cpu, or such as cpu-avx2");
  app.add_option("--case", options.case_filter, "The case with this name, or else those whose names contain it");
  app.add_flag("--small", options.small, "Only the small cases, which suit a sanitizer");
  app.add_flag("--list", only_lists, "Print the cases' names and run nothing");
  app.add_option("-t,--threads", options.num_threads, "Threads (default: one for each core)")
      ->check(CLI::Range(1, 1024));
  if (const auto status = config::parse_flags(app, arguments)) return *status;

  if (only_lists) {
    for (const std::string& name : selftest::case_names(options)) std::cout << name << '\n';
    return EXIT_SUCCESS;
  }
  const int num_failed = selftest::run(options, selftest::find_subjects(options, std::cout), std::cout);
  return num_failed == 0 ? EXIT_SUCCESS : EXIT_FAILURE;
}

}  // namespace outrider::cli
