// What a step must at least move and compute, and how long the device must take for that.
#pragma once

#include "engine/models/description.h"
#include "engine/scheduler/rehearsal.h"
#include "kernels/backend.h"

namespace outrider::cli {

struct StepCost {
  double num_bytes = 0;  // weights touched as the file stores them, recurrent state in and out, and KV
  double num_flops = 0;  // of matrix products and attention
};

// Rows are taken to choose their experts uniformly. Verifying drafts counts; the drafter's own work does not.
StepCost step_cost(const engine::ModelDescription& model, const engine::Plan& plan, engine::StepShape shape);

// Whichever of memory and arithmetic takes longer; 0 if the device knows neither of its peaks.
double least_seconds(StepCost cost, const kernels::DeviceInfo& device);

}  // namespace outrider::cli
