// Choices that change speed, and results by no more than rounding. `outrider bench --variants` times many settings of
// them in one run.
#pragma once

namespace outrider::kernels::cuda {

struct Tuning {
  int chains = 1;                   // 0 gives each op of a one-row step its own kernels
  int chain_copies = 3;             // slots on their way at once; more would delay every other load
  int routed_chain_copies = 2;      // the same with experts, where more of the time goes to mail
  int guesses = 1;                  // 0 leaves out a chain's guess at the experts
  int prefetched_tiles = 2;         // of the next attention op's pages, by each of a chain's blocks
  int paired_matrix_mib = 32;       // see max_blocks_for
  int cached_input_mib = 22;        // the input rows that tiles running together may keep in the L2 cache
  int tile_cost_rows = 32;          // a tile's fixed cost, in rows' worth; more favours taller tiles
  int expert_rows_percent = 100;    // scales the rows for which an expert's tile has room
  int attention_percent = 100;      // scales the multiprocessors for which a short run's keys are split
  int delta_prepare_blocks = 1024;  // at most, on Hopper, where they run beside the scan

  // OUTRIDER_CUDA_TUNING holds NAME=VALUE pairs with commas between. Throws BackendError.
  static Tuning from_environment();
};

}  // namespace outrider::kernels::cuda
