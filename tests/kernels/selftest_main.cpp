// The small cases of `outrider selftest`, for a build that has only the kernels, as a cross-build may.
#include <cstdlib>
#include <iostream>
#include <random>

#include "kernels/selftest/selftest.h"

int main(int argc, char** argv) try {
  namespace selftest = outrider::kernels::selftest;
  const std::vector<std::string> arguments(argv + 1, argv + argc);
  if (arguments.empty() || arguments.size() > 3) {
    std::cerr << "Usage: kernels-selftest BACKEND [CASE [SEED]]\n";
    return 2;
  }
  const selftest::Options options{.seed = arguments.size() > 2 ? std::stoull(arguments[2]) : std::random_device()(),
                                  .backend = arguments[0],
                                  .case_filter = arguments.size() > 1 ? arguments[1] : "",
                                  .small = true};
  const int num_failed = selftest::run(options, selftest::find_subjects(options, std::cout), std::cout);
  return num_failed == 0 ? EXIT_SUCCESS : EXIT_FAILURE;
} catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return EXIT_FAILURE;
}
