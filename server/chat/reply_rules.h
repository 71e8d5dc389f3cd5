// What sampling must hold a reply to.
#pragma once

#include <optional>

#include "engine/grammar/compiler.h"
#include "server/chat/reply_plan.h"

namespace outrider::server::chat {

// A negative budget is no limit.
[[nodiscard]] engine::ReplyRules make_reply_rules(const ReplyPlan& plan,
                                                  const std::optional<engine::Pattern>& answer_format,
                                                  int reasoning_budget_tokens);

}  // namespace outrider::server::chat
