// The child's side of a probe, and how it tells the parent.
#pragma once

#include <string>
#include <vector>

#include "kernels/cuda_loader/probe.h"

namespace outrider::kernels {

struct ProbeReport {
  GpuProbe probe;        // as far as the child came
  std::string activity;  // the last that it began: "starting the driver"
  bool is_complete = false;
};

// Given these, any program that links this library probes and exits, before its main function starts. The child passes
// over the first `num_failed_modules` of the modules that suit.
std::vector<std::string> probe_arguments(const ProbeOptions& options, int num_failed_modules);

ProbeReport parse_probe_report(const std::string& text);

}  // namespace outrider::kernels
