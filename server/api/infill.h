// The prompt of /infill.
#pragma once

#include <vector>

#include "server/api/field.h"
#include "server/api/service.h"

namespace outrider::server::api {

// Other files, then the text before the cursor and after it, cut so that the reply has room in the context.
[[nodiscard]] std::vector<TokenId> read_infill_prompt(const Service& service, const Field& body, int max_new_tokens);

}  // namespace outrider::server::api
