#include "kernels/cuda/tuning.h"

#include <charconv>
#include <cstdlib>
#include <map>
#include <sstream>
#include <string>

#include "kernels/backend.h"

namespace outrider::kernels::cuda {

Tuning Tuning::from_environment() {
  Tuning tuning;
  const std::map<std::string, int*> fields{{"chains", &tuning.chains},
                                           {"chain_copies", &tuning.chain_copies},
                                           {"routed_chain_copies", &tuning.routed_chain_copies},
                                           {"guesses", &tuning.guesses},
                                           {"prefetched_tiles", &tuning.prefetched_tiles},
                                           {"paired_matrix_mib", &tuning.paired_matrix_mib},
                                           {"cached_input_mib", &tuning.cached_input_mib},
                                           {"tile_cost_rows", &tuning.tile_cost_rows},
                                           {"expert_rows_percent", &tuning.expert_rows_percent},
                                           {"attention_percent", &tuning.attention_percent},
                                           {"delta_prepare_blocks", &tuning.delta_prepare_blocks}};
  const char* text = std::getenv("OUTRIDER_CUDA_TUNING");
  std::istringstream pairs(text != nullptr ? text : "");
  for (std::string pair; std::getline(pairs, pair, ',');) {
    if (pair.empty()) continue;
    const auto field = fields.find(pair.substr(0, pair.find('=')));
    const char* end = pair.data() + pair.size();
    constexpr int kMaxValue = 1024;
    int value = -1;
    if (field == fields.end() || std::from_chars(pair.data() + pair.find('=') + 1, end, value).ptr != end ||
        value < 0 || value > kMaxValue) {
      std::string names;
      for (const auto& [name, unused] : fields) names += " " + name;
      throw BackendError("OUTRIDER_CUDA_TUNING takes NAME=VALUE, with a value from 0 to 1024 and one of the names" +
                         names);
    }
    *field->second = value;
  }
  return tuning;
}

}  // namespace outrider::kernels::cuda
