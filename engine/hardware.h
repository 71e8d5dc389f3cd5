// The machine, and the backends that it offers. Tests make their own.
#pragma once

#include <functional>
#include <memory>

#include "engine/machine/machine.h"
#include "kernels/backend.h"

namespace outrider::engine {

struct Hardware {
  Machine machine;
  std::unique_ptr<kernels::Backend> cpu;
  std::unique_ptr<kernels::Sizer> gpu_sizer;                    // null without a GPU
  std::function<std::unique_ptr<kernels::Backend>()> open_gpu;  // called only once a plan fits
};

using HardwareFinder = std::function<Hardware(const config::EngineSettings&)>;

// For a machine that is already described. It opens no device.
Hardware hardware_of(const config::EngineSettings& settings, Machine machine);

// This machine's, with its GPU tried. Throws SettingsError.
Hardware find_hardware(const config::EngineSettings& settings);

}  // namespace outrider::engine
