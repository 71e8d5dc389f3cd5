#pragma once

namespace outrider::config {

// Of either sign. It is far past any use, and small enough that a trained adapter's sums stay finite.
inline constexpr float kMaxAdapterScale = 1000;

}  // namespace outrider::config
