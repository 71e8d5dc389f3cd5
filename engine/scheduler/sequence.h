// One request as the scheduler sees it: tokens computed, tokens wanted, and what it holds.
#pragma once

#include <cstdint>
#include <optional>
#include <vector>

#include "engine/sampling/sampler.h"

namespace outrider::engine {

struct Sequence {
  Sampler sampler;
  std::vector<TokenId> tokens;  // the prompt, then each generated token that the host has seen
  int num_prompt_tokens = 0;
  int max_tokens = 0;                 // it ends by length when it has this many, prompt included
  std::optional<uint64_t> cache_key;  // see Prefix; empty keeps it out of the prefix cache
  std::vector<int> branch_points;     // from likely_branch_points
  int num_unscored = 0;    // of the prompt's last tokens, those whose log-probability is still to be asked for
  uint64_t id = 0;         // lower is older
  bool is_paused = false;  // its reader is behind
  int num_unseen = 0;      // tokens that queued steps will sample
  std::vector<float> adapter_scales;
  std::vector<TokenId> drafts;      // for the step that is being made; its pages cover them
  bool is_one_run = false;          // an encoder's input is never cut into chunks
  int second_segment_position = 0;  // as in kernels::Run
  bool is_steered = false;          // a grammar left few choices for its last token

  // The rest is the scheduler's.
  bool has_started = false;
  bool is_ending = false;       // its last step is queued
  int num_cached_tokens = 0;    // reused when it first started
  int num_computed = 0;         // tokens in the caches once the queued steps have run
  int state_position = 0;       // of those, the ones that its slot has taken in, which leaves out the last run's drafts
  int num_accepted_drafts = 0;  // of its last run, which its next run must tell the device
  int num_offered = 0;          // of its prompt, what the prefix cache has been given
  int last_snapshot_point = 0;
  std::vector<int> snapshot_points;  // those still ahead, rising; each ends a chunk
  int slot = -1;
  int num_reserved_pages = 0;  // promised to it; `pages` holds those that it has come to
  std::vector<int32_t> pages;

  [[nodiscard]] int num_wanted() const { return static_cast<int>(tokens.size()) + num_unseen; }
  [[nodiscard]] bool is_decoding() const {
    return num_wanted() > num_prompt_tokens && num_wanted() - num_computed == 1;
  }
  // It takes no rows now, and so is the first to give up its state.
  [[nodiscard]] bool is_resting() const { return is_paused || is_ending; }
  // The position of its next row that needs logits.
  [[nodiscard]] int next_output_position() const { return num_wanted() - 1 - num_unscored; }
};

}  // namespace outrider::engine
