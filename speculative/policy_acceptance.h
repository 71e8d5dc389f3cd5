// The chance that a draft is accepted, given that those before it were, as learned from rounds.
#pragma once

#include <array>
#include <cstdint>
#include <vector>

#include "engine/draft_policy.h"

namespace outrider::speculative {

using ByPosition = std::array<float, kernels::kMaxDrafts>;

// Counts fade with every step, so that the figures follow the text.
class AcceptanceModel {
 public:
  // It learns only from entries that are steered, or only from the others.
  AcceptanceModel(int max_runs, bool is_for_steered);

  // The drafter's running figures, moved by how this sequence has done against them.
  [[nodiscard]] ByPosition chances(const engine::RoundEntry& entry) const;
  // The same once the entry's confidences are known.
  [[nodiscard]] ByPosition chances_by_confidence(const engine::RoundEntry& entry) const;
  // Whether enough confidences have been seen lately to judge them, and whether they then tell drafts apart.
  [[nodiscard]] bool knows_confidences() const;
  [[nodiscard]] bool do_confidences_tell() const;

  void observe(const engine::Round& round);

 private:
  struct Counts {
    ByPosition num_tried{};
    ByPosition num_accepted{};

    void add(int position, float weight, float outcome);
    void fade(float factor);
  };
  struct Record {
    uint64_t sequence_id = 0;
    Counts counts;
  };
  // Sums for the least-squares line from confidence (x) to acceptance (y).
  struct Line {
    double n = 0, x = 0, y = 0, xx = 0, xy = 0;

    void add(double confidence, double outcome);
    void fade();
    [[nodiscard]] double variance() const;
    [[nodiscard]] double slope() const;
    [[nodiscard]] float at(float confidence) const;
  };

  void count(const engine::RoundEntry& entry, bool has_confidences, Counts& own);
  void update_rates();

  bool is_for_steered_;
  Counts totals_;
  ByPosition rates_{};
  std::vector<Record> records_;  // by slot
  Line line_;                    // of the drafts that were judged
  Line read_;                    // of all that were read, for their spread: the judged may be only the confident
};

}  // namespace outrider::speculative
