#include "kernels/host/host_backend.h"

namespace outrider::kernels {

void HostBackend::cap_logits(float* /*logits*/, int /*num_tokens*/, float /*cap*/) {
  throw BackendError("cap_logits is not implemented");
}

void HostBackend::add_to_stream(const float* /*rows*/, const Stream& /*stream*/, int /*width*/) {
  throw BackendError("add_to_stream is not implemented");
}

void HostBackend::activate(const ActivateOp& /*op*/) { throw BackendError("activate is not implemented"); }

void HostBackend::mix_layer_inputs(const LayerInputsOp& /*op*/) {
  throw BackendError("mix_layer_inputs is not implemented");
}

}  // namespace outrider::kernels
