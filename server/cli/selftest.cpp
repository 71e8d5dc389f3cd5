#include "kernels/selftest/selftest.h"

#include <cstdlib>
#include <iostream>
#include <random>

#include "config/flag_set.h"
#include "server/cli/commands.h"

namespace outrider::cli {

int run_selftest(const std::vector<std::string>& arguments) {
  namespace selftest = kernels::selftest;
  selftest::Options options{.seed = std::random_device()()};
  bool only_lists = false;
  config::FlagSet flags("outrider selftest", "Compare every op of every backend that is present with the reference.");
  flags.add({"--seed", "N", "", "Seed of the test data (default: a new one, which is printed)",
             [&options](const config::FlagValue& value) { options.seed = value.unsigned_integer(); }});
  flags.add_text("--backend", "NAME", "Only this one, which must be present: cuda, cpu, or such as cpu-avx2",
                 options.backend);
  flags.add_text("--case", "NAME", "The case with this name, or else those whose names contain it",
                 options.case_filter);
  flags.add_switch("--small", "Only the small cases, which suit a sanitizer", options.small);
  flags.add_switch("--list", "Print the cases' names and run nothing", only_lists);
  flags.add_integer("-t --threads", "Threads (default: one for each core)", options.num_threads, 1, 1024);
  if (const auto status = config::parse_flags(flags, arguments)) return *status;

  if (only_lists) {
    for (const std::string& name : selftest::case_names(options)) std::cout << name << '\n';
    return EXIT_SUCCESS;
  }
  const int num_failed = selftest::run(options, selftest::find_subjects(options, std::cout), std::cout);
  return num_failed == 0 ? EXIT_SUCCESS : EXIT_FAILURE;
}

}  // namespace outrider::cli
