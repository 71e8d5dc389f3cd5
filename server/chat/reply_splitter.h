// The one ReplyParser. It follows a syntax's table of markers.
#pragma once

#include <memory>

#include "engine/text/tokenizer.h"
#include "server/chat/reply_parser.h"
#include "server/chat/reply_plan.h"

namespace outrider::server::chat {

// The tokenizer must outlive the parser.
[[nodiscard]] std::unique_ptr<ReplyParser> make_reply_splitter(std::shared_ptr<const ReplyPlan> plan,
                                                               const engine::Tokenizer& tokenizer);

}  // namespace outrider::server::chat
