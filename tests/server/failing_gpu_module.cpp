// Stands in for the CUDA module in tests/client/test_program.py: a device that works until a step holds a given token.
#include <algorithm>

#include "kernels/cuda_loader/module.h"
#include "kernels/reference/reference_backend.h"

namespace outrider::kernels {
namespace {

constexpr TokenId kFatalToken = 777;

class FailingBackend final : public ReferenceBackend {
 public:
  using ReferenceBackend::ReferenceBackend;

  void set_step(const StepLayout& layout) override {
    if (std::ranges::count(layout.tokens, kFatalToken) > 0) throw BackendError("the GPU has fallen off the bus");
    ReferenceBackend::set_step(layout);
  }
};

}  // namespace
}  // namespace outrider::kernels

extern "C" void outrider_make_cuda_backend(int /*device_index*/, std::unique_ptr<outrider::kernels::Backend>& backend) {
  backend = std::make_unique<outrider::kernels::FailingBackend>(1);
}
