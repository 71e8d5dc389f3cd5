// Attention's part of a step's plan: a set of work lists for the paged shape, and one for the ring's.
#pragma once

#include <initializer_list>

#include "kernels/cuda/step_plan.h"

namespace outrider::kernels::cuda {

// Whether a step of this many rows goes to the decode kernel. The flash kernel takes any other.
bool uses_decode_kernel(int num_rows, const AttentionShape& shape, Target target);

// The most that a step within the limits can need.
int max_partial_rows(const StepLimits& limits, const AttentionShape& shape);

// Lists that have room for any one of the shapes.
AttentionLists carve_attention_lists(const StepLimits& limits,
                                     std::initializer_list<std::optional<AttentionShape>> shapes, Carver& carver);

// Comes after the plan's rows are written.
void plan_attention(const StepLayout& layout, const StepLimits& limits, int num_multiprocessors, Target target,
                    const StepPlan& plan);

}  // namespace outrider::kernels::cuda
