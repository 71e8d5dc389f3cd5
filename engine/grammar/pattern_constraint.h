#pragma once

#include <memory>
#include <vector>

#include "engine/constraint.h"
#include "engine/grammar/network.h"
#include "engine/grammar/token_tables.h"

namespace outrider::engine::grammar {

// Holds the reply to the network. An end token may come where the reply is complete, or where its spelling completes
// it.
[[nodiscard]] std::shared_ptr<const ConstraintSource> constrain_to(std::shared_ptr<const Network> network,
                                                                   std::shared_ptr<const TokenTables> tokens,
                                                                   std::vector<TokenId> end_tokens);

}  // namespace outrider::engine::grammar
