// Steps that sequences take, and the layouts that they come to.
#pragma once

#include <map>
#include <string>

#include "kernels/selftest/data.h"

namespace outrider::kernels::selftest {

// The next rows of the sequence in a slot.
struct Piece {
  int slot = 0;
  int num_rows = 0;
  bool restarts = false;  // a new sequence takes over the slot, and the old one's pages are free for reuse
  int num_dropped = 0;    // rows first taken off the sequence's end; drafts that are left count as accepted
  int num_drafts = 0;
};

struct ScriptStep {
  std::vector<Piece> pieces;
  bool checked = true;  // false for a step that only fills the KV cache
  bool is_drafting = false;
};

using Script = std::vector<ScriptStep>;

// Runs and sizes of both kinds, alone and mixed, across page and chunk boundaries, and with a slot reused.
Script short_script();
Script long_script();
// Many sequences of different lengths, decoded together.
Script crowd_script(int num_sequences, int max_prompt_tokens);
// Steps of like sizes but different runs, so that a recording is replayed on other layouts.
Script replay_script();
// Unchecked steps that bring a slot to this length.
Script filling_script(int slot, int num_tokens);
// Verification rounds after a prompt, in which each sequence has every number of drafts up to `max_drafts` accepted.
// Several sequences are joined by a plain decode, now and then a prefill run, and a restart over a full log.
Script rounds_script(int num_sequences, int max_drafts, int num_prompt_tokens);

// A script turned into layouts, with shuffled pages.
struct Plan {
  Plan(const Script& script, const StepLimits& shapes, Random& random);

  // Such as "step 2 (1@63 17@0)", for runs of 1 row at position 63 and 17 at position 0. "8@9+2-7" folds in 2 drafts
  // and logs 7.
  [[nodiscard]] std::string describe(size_t step) const;

  std::vector<StepLayout> layouts;
  StepLimits limits;
  int num_pages = 0;

 private:
  struct Sequence {
    int num_tokens = 0;
    int num_drafts = 0;
    std::vector<int> pages;
  };

  void add_step(const ScriptStep& step);

  std::map<int, Sequence> sequences_;
};

}  // namespace outrider::kernels::selftest
