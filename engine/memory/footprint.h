// All that a plan takes of each pool at its peak, from the start of loading on.
#pragma once

#include <vector>

#include "engine/forecast.h"
#include "engine/memory/plan.h"

namespace outrider::engine {

// One for each of the machine's pools.
std::vector<PoolForecast> footprint_of(const Plan& plan, const Machine& machine);

}  // namespace outrider::engine
