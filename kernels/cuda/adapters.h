// Low-rank adapters. The plain product runs first, and two small kernels then add the adapters' terms to its results.
#pragma once

#include "kernels/adapter_ops.h"
#include "kernels/cuda/launchers.h"

namespace outrider::kernels::cuda {

// They follow the experts' own scratch, which this counts too.
size_t adapter_scratch_bytes(const StepLimits& limits);

void launch_adapted_product(StepContext& step, const AdaptedProductOp& op);

// For an ExpertsOp that has adapters. The first follows the router's product, and the second replaces the other two.
void launch_router_terms(StepContext& step, const ExpertsOp& op, float* logits, int stride);
void launch_adapted_experts(StepContext& step, const ExpertAdapters& adapters, const ExpertProduct& gate_up,
                            const ExpertProduct& down, const ExpertWork& work, int tile_rows);

}  // namespace outrider::kernels::cuda
