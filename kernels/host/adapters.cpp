#include "kernels/host/host_backend.h"

namespace outrider::kernels {

void HostBackend::project_adapted(const AdaptedProductOp& /*op*/) {
  throw BackendError("project_adapted is not implemented");
}

}  // namespace outrider::kernels
