// What a sequence gives up when its context is full and it is to go on. The numbers are llama-server's.
#pragma once

#include <algorithm>

#include "engine/request.h"

namespace outrider::engine {

// A reply is held in memory, so one that never ends by itself stops shifting after this many tokens.
inline constexpr int kMaxShiftedReplyTokens = 1 << 20;

struct ContextShift {
  // A negative Request::num_kept_tokens keeps the prompt.
  ContextShift(const Request& request, int num_prompt_tokens, int context_tokens, bool adds_bos) {
    const int num_asked = request.num_kept_tokens < 0 ? num_prompt_tokens : request.num_kept_tokens;
    num_kept_tokens =
        std::min(std::min(num_asked, context_tokens) + (adds_bos ? 1 : 0), std::max(context_tokens - 4, 0));
    const int num_later = context_tokens - 1 - num_kept_tokens;
    const int num_wanted = request.num_discarded_tokens > 0 ? request.num_discarded_tokens : num_later / 2;
    num_discarded_tokens = std::max(std::min(num_wanted, num_later - 1), 1);
  }

  int num_kept_tokens = 0;       // at the start
  int num_discarded_tokens = 0;  // after those
};

}  // namespace outrider::engine
