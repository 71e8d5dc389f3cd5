// The arguments of the ops that apply low-rank adapters.
#pragma once

#include "kernels/ops.h"

namespace outrider::kernels {

struct AdaptedProductOp {};

struct ExpertAdapters {};

}  // namespace outrider::kernels
