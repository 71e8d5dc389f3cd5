// One request as the scheduler sees it: tokens computed, tokens wanted, and what it holds.
#pragma once

#include <cstdint>
#include <vector>

#include "engine/sampling/sampler.h"

namespace outrider::engine {

struct Sequence {
  Sampler sampler;
  std::vector<TokenId> tokens;  // the prompt, then each generated token that the host has seen
  int num_prompt_tokens = 0;
  int max_tokens = 0;           // it ends by length when it has this many, prompt included
  uint64_t id = 0;              // lower is older
  bool is_paused = false;       // its reader is behind
  int num_unseen = 0;           // tokens that queued steps will sample
  std::vector<TokenId> drafts;  // for the step that is being made; its pages cover them

  // The rest is the scheduler's.
  int num_computed = 0;         // tokens in the caches once the queued steps have run
  int num_accepted_drafts = 0;  // of its last run, which its next run must tell the device
  int slot = -1;
  int num_reserved_pages = 0;  // promised to it; `pages` holds those that it has come to
  std::vector<int32_t> pages;

  [[nodiscard]] int num_wanted() const { return static_cast<int>(tokens.size()) + num_unseen; }
  [[nodiscard]] bool is_decoding() const {
    return num_wanted() > num_prompt_tokens && num_wanted() - num_computed == 1;
  }
};

}  // namespace outrider::engine
