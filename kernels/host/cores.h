// How many threads are worth starting.
#pragma once

#include <span>
#include <string>

namespace outrider::kernels {

// The physical cores of these logical processors, as a folder like /sys/devices/system/cpu describes them. Those with
// less than half the capacity of the best are left out, since every loop would wait for their last task. That drops the
// little cores of a big.LITTLE design, and keeps two kinds of large core.
int count_fast_cores(std::span<const int> processors, const std::string& folder);

}  // namespace outrider::kernels
