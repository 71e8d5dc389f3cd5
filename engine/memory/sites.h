// The backends that a model is spread over.
#pragma once

#include "kernels/backend.h"

namespace outrider::engine {

struct Sites {
  // NOLINTNEXTLINE(google-explicit-constructor): most models lie on one backend
  Sites(kernels::Backend& main_backend, kernels::Backend* host_backend = nullptr)
      : main(main_backend), host(host_backend) {}

  kernels::Backend& main;  // has the last layers, the head and the drafter, and samples
  kernels::Backend* host;  // the CPU, where `main` is a GPU that does not have everything; otherwise null
};

}  // namespace outrider::engine
