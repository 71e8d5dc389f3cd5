#include "kernels/host/host_backend.h"

namespace outrider::kernels {

void HostBackend::layer_norm(const LayerNormOp& /*op*/) { throw BackendError("layer_norm is not implemented"); }

}  // namespace outrider::kernels
