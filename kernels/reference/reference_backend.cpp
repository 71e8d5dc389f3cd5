#include "kernels/reference/reference_backend.h"

#include "kernels/backends.h"

namespace outrider::kernels {

DeviceInfo ReferenceBackend::info() const { return {.backend = "reference", .name = "scalar FP32", .pool = "host"}; }

std::unique_ptr<Backend> make_reference_backend() { return std::make_unique<ReferenceBackend>(0); }

}  // namespace outrider::kernels
