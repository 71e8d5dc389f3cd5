// The one symbol that the CUDA module exports.
#pragma once

#include <memory>

#include "kernels/backend.h"

// Throws BackendError. The module and the program come from one build, so they may share C++ types.
extern "C" void outrider_make_cuda_backend(int device_index, std::unique_ptr<outrider::kernels::Backend>& backend);
