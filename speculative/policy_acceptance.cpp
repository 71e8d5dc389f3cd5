#include "speculative/policy_acceptance.h"

#include <algorithm>
#include <cmath>
#include <numeric>

namespace outrider::speculative {
namespace {

// Weights count drafts. The first guess is hopeful, and fades like any other count. It outweighs a short run of bad
// luck, since drafts that were given up are seldom probed. Where a grammar steers, rejections are no luck, and it gives
// way at once.
constexpr float kFirstGuess = 0.75F;
constexpr float kFirstGuessWeight = 20;
constexpr float kSteeredGuessWeight = 3;
constexpr float kConfidenceWeight = 3;  // of a confidence itself, against the line
constexpr float kPositionWeight = 40;   // of the position before, in a position's rate
constexpr float kDrafterWeight = 32;    // of the drafter's rates, in a sequence's
constexpr float kMinKeptWeight = 6;     // a long spell without drafts fades the totals no further
constexpr float kFade = 1 - 1.0F / 96;
constexpr float kMaxChance = 0.995F;

constexpr double kLineFade = 1 - 1.0 / 1024;
constexpr double kMinLineWeight = 40;
constexpr double kSlopeWeight = 0.5;         // of a slope of 1, against the sum of squared deviations
constexpr double kMinUsefulVariance = 0.01;  // of the chances that the line gives

float sum(const ByPosition& values) { return std::accumulate(values.begin(), values.end(), 0.0F); }

}  // namespace

void AcceptanceModel::Counts::add(int position, float weight, float outcome) {
  num_tried[position] += weight;
  num_accepted[position] += weight * outcome;
}

// Tiny counts become zero, before they become slow subnormal numbers.
void AcceptanceModel::Counts::fade(float factor) {
  for (ByPosition* counts : {&num_tried, &num_accepted}) {
    for (float& count : *counts) count = count > 1e-6F ? count * factor : 0;
  }
}

void AcceptanceModel::Line::add(double confidence, double outcome) {
  *this = {n + 1, x + confidence, y + outcome, xx + confidence * confidence, xy + confidence * outcome};
}

void AcceptanceModel::Line::fade() {
  if (n < 1) return;
  for (double* total : {&n, &x, &y, &xx, &xy}) *total = *total > 1e-9 ? *total * kLineFade : 0;
}

double AcceptanceModel::Line::variance() const { return n > 0 ? std::max(xx / n - (x / n) * (x / n), 0.0) : 0; }

double AcceptanceModel::Line::slope() const {
  return n > 0 ? std::max((xy - x * y / n + kSlopeWeight) / (n * variance() + kSlopeWeight), 0.0) : 1;
}

float AcceptanceModel::Line::at(float confidence) const {
  // As if a few drafts of this very confidence had been accepted at just that rate.
  const double mean_x = (x + kConfidenceWeight * confidence) / (n + kConfidenceWeight);
  const double mean_y = (y + kConfidenceWeight * confidence) / (n + kConfidenceWeight);
  return std::clamp(static_cast<float>(mean_y + slope() * (confidence - mean_x)), 0.0F, kMaxChance);
}

AcceptanceModel::AcceptanceModel(int max_runs, bool is_for_steered)
    : is_for_steered_(is_for_steered), records_(max_runs) {
  totals_.add(0, is_for_steered ? kSteeredGuessWeight : kFirstGuessWeight, kFirstGuess);
  update_rates();
}

ByPosition AcceptanceModel::chances(const engine::RoundEntry& entry) const {
  // Drafts that stop after bad luck are seldom tried again, so the chances err upwards, by up to a standard error.
  const float num_tried = sum(totals_.num_tried);
  const float rate = sum(totals_.num_accepted) / num_tried;
  float offset = rate * std::sqrt(rate * (1 - rate) / num_tried);
  if (const Record& record = records_[entry.slot]; record.sequence_id == entry.sequence_id) {
    const Counts& own = record.counts;
    const float expected = std::inner_product(rates_.begin(), rates_.end(), own.num_tried.begin(), 0.0F);
    offset += (sum(own.num_accepted) - expected) / (sum(own.num_tried) + kDrafterWeight);
  }
  ByPosition result = rates_;
  for (float& chance : result) chance = std::clamp(chance + offset, 0.0F, kMaxChance);
  return result;
}

ByPosition AcceptanceModel::chances_by_confidence(const engine::RoundEntry& entry) const {
  ByPosition result{};
  for (int i = 0; i < entry.num_proposed; ++i) result[i] = line_.at(entry.confidences[i]);
  return result;
}

bool AcceptanceModel::knows_confidences() const { return line_.n >= kMinLineWeight; }

bool AcceptanceModel::do_confidences_tell() const {
  return knows_confidences() && line_.slope() * line_.slope() * read_.variance() > kMinUsefulVariance;
}

void AcceptanceModel::observe(const engine::Round& round) {
  if (std::ranges::count(round.entries, is_for_steered_, &engine::RoundEntry::is_steered) == 0) return;
  if (sum(totals_.num_tried) > kMinKeptWeight) totals_.fade(kFade);
  line_.fade();
  read_.fade();
  for (const engine::RoundEntry& entry : round.entries) {
    if (entry.is_steered != is_for_steered_) continue;
    Record& record = records_[entry.slot];
    if (record.sequence_id != entry.sequence_id) record = {entry.sequence_id};
    record.counts.fade(kFade);
    count(entry, round.has_confidences, record.counts);
  }
  update_rates();
}

void AcceptanceModel::count(const engine::RoundEntry& entry, bool has_confidences, Counts& own) {
  const auto add = [&](int position, float weight, float outcome) {
    totals_.add(position, weight, outcome);
    own.add(position, weight, outcome);
  };
  for (int i = 0; i < std::min(entry.length, entry.num_accepted + 1); ++i) {
    const float outcome = i < entry.num_accepted ? 1 : 0;
    add(i, 1, outcome);
    if (has_confidences) line_.add(entry.confidences[i], outcome);
  }
  for (int i = 0; has_confidences && i < entry.num_proposed; ++i) read_.add(entry.confidences[i], 0);
  if (entry.num_accepted < entry.length) return;
  // Drafts that were never verified count too, or the rates would be those of the confident ones alone.
  float weight = 1;
  for (int i = entry.length; i < entry.num_proposed && weight > 0; ++i) {
    const float chance = entry.is_cut ? 0 : line_.at(entry.confidences[i]);
    add(i, weight, chance);
    weight *= chance;
  }
}

void AcceptanceModel::update_rates() {
  float rate = sum(totals_.num_accepted) / sum(totals_.num_tried);
  for (size_t i = 0; i < rates_.size(); ++i) {
    rate = (totals_.num_accepted[i] + kPositionWeight * rate) / (totals_.num_tried[i] + kPositionWeight);
    rates_[i] = std::min(rate, kMaxChance);
  }
}

}  // namespace outrider::speculative
