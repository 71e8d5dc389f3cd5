#include "kernels/host/cores.h"

#include <algorithm>
#include <fstream>
#include <map>

namespace outrider::kernels {

int count_fast_cores(std::span<const int> processors, const std::string& folder) {
  std::map<std::string, int> capacities;  // by the core's list of processors; 0 where the system gives none
  int best = 0;
  for (const int processor : processors) {
    const std::string path = folder + "/cpu" + std::to_string(processor);
    std::string siblings = std::to_string(processor);
    std::ifstream(path + "/topology/thread_siblings_list") >> siblings;
    std::ifstream(path + "/cpu_capacity") >> capacities[siblings];
    best = std::max(best, capacities[siblings]);
  }
  return static_cast<int>(std::ranges::count_if(capacities, [&](const auto& core) { return 2 * core.second >= best; }));
}

}  // namespace outrider::kernels
