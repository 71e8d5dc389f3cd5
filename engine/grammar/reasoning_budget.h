#pragma once

#include <memory>

#include "engine/grammar/compiler.h"
#include "engine/grammar/token_tables.h"

namespace outrider::engine::grammar {

// Adds the budget to a pattern's constraint, which may be null. The pattern comes first: while it forbids the closing,
// reasoning goes on. Throws GrammarError.
[[nodiscard]] std::shared_ptr<const ConstraintSource> limit_reasoning(ReasoningBudget budget,
                                                                      std::shared_ptr<const ConstraintSource> pattern,
                                                                      std::shared_ptr<const TokenTables> tokens);

}  // namespace outrider::engine::grammar
