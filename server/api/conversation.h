// A chat request's messages and tools, checked and put through the model's template.
#pragma once

#include <vector>

#include "server/api/field.h"
#include "server/api/service.h"

namespace outrider::server::api {

[[nodiscard]] std::vector<TokenId> read_conversation(const Service& service, const Field& body);

}  // namespace outrider::server::api
