#include "engine/scheduler/step.h"

#include <algorithm>
#include <utility>

#include "engine/adapters/scales.h"
#include "engine/memory/plan.h"

namespace outrider::engine {

void Step::add_run(Sequence& sequence, int num_rows) {
  StepEntry entry{.sequence_id = sequence.id,
                  .is_decode = sequence.is_decoding(),
                  .follows_unseen_token = sequence.num_unseen > 0,
                  .first_sample = static_cast<int>(samples.size())};
  const int begin = sequence.num_computed;
  const int end = begin + num_rows;
  const int first_row = layout.num_rows();
  const std::vector<TokenId> drafts = std::exchange(sequence.drafts, {});
  const int num_drafts = static_cast<int>(drafts.size());

  layout.runs.push_back({num_rows + num_drafts, begin, sequence.slot, static_cast<int>(layout.pages.size()), num_drafts,
                         std::exchange(sequence.num_accepted_drafts, 0), sequence.second_segment_position});
  add_adapter_scales(layout, sequence.adapter_scales);
  layout.pages.insert(layout.pages.end(), sequence.pages.begin(), sequence.pages.begin() + pages_for(end + num_drafts));
  if (entry.follows_unseen_token) {
    layout.tokens.push_back(kernels::kLastSampled);
  } else {
    layout.tokens.insert(layout.tokens.end(), sequence.tokens.begin() + begin, sequence.tokens.begin() + end);
  }
  layout.tokens.insert(layout.tokens.end(), drafts.begin(), drafts.end());
  sequence.state_position = end;
  sequence.num_computed = end + num_drafts;

  for (; sequence.num_unscored > 0 && sequence.next_output_position() < end; --sequence.num_unscored) {
    const int position = sequence.next_output_position();
    layout.output_rows.push_back(first_row + position - begin);
    samples.push_back(sequence.sampler.scoring(sequence.tokens[position + 1], sequence.slot));
    ++entry.num_scored;
  }
  const bool is_at_end = end == sequence.num_wanted();
  entry.is_last = is_at_end && end + 1 >= sequence.max_tokens;
  if (is_at_end && end < sequence.max_tokens) {
    entry.num_chosen = 1 + num_drafts;
    for (int row = first_row + num_rows - 1; row < layout.num_rows(); ++row) layout.output_rows.push_back(row);
    samples.push_back(sequence.sampler.next(sequence.tokens, entry.follows_unseen_token, sequence.slot));
    sequence.sampler.add_verification(sequence.tokens, drafts, samples);
    ++sequence.num_unseen;
  }
  entries.push_back(entry);
}

}  // namespace outrider::engine
