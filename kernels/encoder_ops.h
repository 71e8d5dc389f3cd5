// The arguments of the op that only encoders need.
#pragma once

#include "kernels/ops.h"

namespace outrider::kernels {

struct LayerNormOp {};

}  // namespace outrider::kernels
