#include <ostream>

#include "kernels/backends.h"
#include "kernels/selftest/selftest.h"

namespace outrider::kernels::selftest {

std::vector<Subject> find_subjects(const Options& options, std::ostream& log) {
  std::vector<Subject> subjects;
  std::string known = "cuda, cpu";
  for (const std::string& instruction_set : cpu_instruction_sets()) {
    const std::string name = "cpu-" + instruction_set;
    known += ", " + name;
    if (options.backend.empty() || options.backend == "cpu" || options.backend == name) {
      subjects.push_back({name, make_cpu_backend(options.num_threads, instruction_set)});
    }
  }
  if (options.backend.empty() || options.backend == "cuda") {
    try {
      subjects.push_back({"cuda", make_cuda_backend(0)});
    } catch (const BackendError& error) {
      if (!options.backend.empty()) throw;
      log << "cuda is not tested: " << error.what() << '\n';
    }
  }
  if (subjects.empty()) throw BackendError("no backend is called '" + options.backend + "' here; choose from " + known);
  return subjects;
}

}  // namespace outrider::kernels::selftest
