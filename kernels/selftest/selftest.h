// Compares backends with the reference, op by op, through the Backend interface alone.
#pragma once

#include <cstdint>
#include <iosfwd>
#include <memory>
#include <span>
#include <string>
#include <vector>

#include "kernels/backend.h"

namespace outrider::kernels::selftest {

struct Options {
  uint64_t seed = 0;
  std::string backend;      // "cuda", "cpu" or one instruction set's "cpu-avx2"; empty for all that are present
  std::string case_filter;  // a case's whole name, or else a part of several
  bool small = false;       // only the cases that are quick even under a sanitizer
  int num_threads = 0;      // 0 for every usable core
};

struct Subject {
  std::string name;
  std::unique_ptr<Backend> backend;
};

std::vector<std::string> case_names(const Options& options);

// Throws BackendError if the options ask for a backend that is not there. Otherwise `log` says what is left out.
std::vector<Subject> find_subjects(const Options& options, std::ostream& log);

// Prints a line for each case and subject, and returns how many failed. Throws std::invalid_argument if no case
// matches.
int run(const Options& options, std::span<const Subject> subjects, std::ostream& log);

}  // namespace outrider::kernels::selftest
