// The routes that show the server to its operator.
#pragma once

#include <span>

#include "server/api/routes.h"

namespace outrider::server::monitor {

[[nodiscard]] std::span<const api::Route> monitor_routes();

}  // namespace outrider::server::monitor
