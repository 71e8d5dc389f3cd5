#include "kernels/selftest/scripts.h"

#include <algorithm>

#include "kernels/selftest/trial.h"

namespace outrider::kernels::selftest {

Script short_script() {
  return {{{{0, 1}}},
          {{{0, 3}, {2, 16}}},
          {{{1, 17}}},
          {{{2, 1}, {0, 65}, {1, 4}}},
          {{{0, 1}, {1, 1}, {2, 1}}},
          {{{0, 2, true}, {2, 20, true}, {1, 43}}},
          {{{1, 2}, {2, 1}, {0, 1}}}};
}

Script long_script() {
  return {{{{0, 64}}},
          {{{3, 200}, {0, 1}, {1, 5}}},
          {{{1, 65}, {3, 16}, {2, 17}, {0, 2}}},
          {{{0, 1}, {1, 1}, {2, 1}, {3, 1}}},
          {{{3, 300}, {1, 130, true}}},
          {{{3, 4}, {0, 1, true}, {1, 9}}},
          {{{3, 33}, {0, 128}}},
          {{{3, 1}, {0, 1}}}};
}

Script crowd_script(int num_sequences, int max_prompt_tokens) {
  ScriptStep prompts;
  ScriptStep decode;
  for (int slot = 0; slot < num_sequences; ++slot) {
    prompts.pieces.push_back({slot, 1 + slot * 37 % max_prompt_tokens});
    decode.pieces.push_back({num_sequences - 1 - slot, 1});
  }
  return {prompts, decode, decode};
}

Script replay_script() {
  return {{{{0, 3}}},
          {{{1, 1}, {0, 2}}},
          {{{2, 1}, {0, 1}, {1, 1}}},
          {{{0, 1}}},
          {{{1, 30}}},
          {{{0, 14}, {2, 16}}},
          {{{2, 20}, {1, 9}, {0, 1}}},
          {{{1, 70}}},
          {{{0, 66}, {1, 1}}},
          {{{1, 200}}},
          {{{1, 1}}},
          {{{1, 1}, {2, 1}, {0, 1, true}}}};
}

Script filling_script(int slot, int num_tokens) {
  constexpr int kChunkTokens = 512;
  Script script;
  for (; num_tokens > 0; num_tokens -= kChunkTokens)
    script.push_back({{{slot, std::min(num_tokens, kChunkTokens)}}, false});
  return script;
}

Script rounds_script(int num_sequences, int max_drafts, int num_prompt_tokens) {
  const int plain_slot = num_sequences;
  const int prefill_slot = num_sequences + 1;
  Script script;
  for (int slot = 0; slot < num_sequences; ++slot) script.push_back({{{slot, num_prompt_tokens + slot}}});
  std::vector<int> num_rejected(num_sequences);
  for (int round = 0; round <= max_drafts + 1; ++round) {
    std::vector<Piece>& pieces = script.emplace_back().pieces;
    for (int slot = 0; slot < num_sequences; ++slot) {
      // 11 has no factor in common with any number of counts but 11, so the counts come in a mixed order.
      const int num_accepted = (11 * round + 3 * slot) % (max_drafts + 1);
      const int wanted = (round + slot) % 3 == 0 ? max_drafts : num_accepted + (round + slot) % 3 - 1;
      const int num_drafts = std::min(wanted, max_drafts);
      pieces.push_back({slot, num_drafts + 1, false, num_rejected[slot], num_drafts});
      num_rejected[slot] = num_drafts - num_accepted;
    }
    if (num_sequences == 1) continue;
    pieces.push_back({plain_slot, 1});
    if (round % 5 == 1) pieces.push_back({prefill_slot, 17 + 4 * round});
    std::rotate(pieces.begin(), pieces.begin() + round % std::ssize(pieces), pieces.end());
  }
  // A plain step folds too. Then a new sequence finds the old one's drafts in the log.
  script.push_back({{{0, 1, false, num_rejected[0]}}});
  script.push_back({{{0, max_drafts + 1, false, 0, max_drafts}}});
  script.push_back({{{0, 2, true, max_drafts, 1}}});
  script.push_back({{{0, 1}}});
  return script;
}

Plan::Plan(const Script& script, const StepLimits& shapes, Random& random) : limits(shapes) {
  for (const ScriptStep& step : script) add_step(step);
  const std::vector<int> order = random.permutation(num_pages);
  for (StepLayout& layout : layouts) {
    for (int32_t& page : layout.pages) page = order[page];
  }
}

void Plan::add_step(const ScriptStep& step) {
  StepLayout& layout = layouts.emplace_back();
  layout.is_drafting = step.is_drafting;
  for (const Piece& piece : step.pieces) {
    Sequence& sequence = sequences_[piece.slot];
    sequence.num_tokens = piece.restarts ? 0 : sequence.num_tokens - piece.num_dropped;
    layout.runs.push_back({piece.num_rows, sequence.num_tokens, piece.slot, static_cast<int>(layout.pages.size()),
                           piece.num_drafts, std::max(sequence.num_drafts - piece.num_dropped, 0)});
    sequence.num_drafts = piece.num_drafts;
    sequence.num_tokens += piece.num_rows;
    const int pages_needed = (sequence.num_tokens + kPageTokens - 1) / kPageTokens;
    while (std::ssize(sequence.pages) < pages_needed) sequence.pages.push_back(num_pages++);
    layout.pages.insert(layout.pages.end(), sequence.pages.begin(), sequence.pages.begin() + pages_needed);
    layout.tokens.resize(layout.tokens.size() + piece.num_rows);
    limits.max_runs = std::max(limits.max_runs, piece.slot + 1);
    limits.max_context_tokens = std::max(limits.max_context_tokens, sequence.num_tokens);
  }
  limits.max_rows = std::max(limits.max_rows, layout.num_rows());
}

std::string Plan::describe(size_t step) const {
  std::string runs;
  for (const Run& run : layouts[step].runs) {
    if (runs.size() > 60) return formatted("step %zu (%s and more)", step, runs.c_str());
    runs += formatted("%s%d@%d", runs.empty() ? "" : " ", run.num_rows, run.first_position);
    if (run.num_drafts + run.num_accepted_drafts > 0)
      runs += formatted("+%d-%d", run.num_accepted_drafts, run.num_drafts);
  }
  return formatted("step %zu (%s)", step, runs.c_str());
}

}  // namespace outrider::kernels::selftest
