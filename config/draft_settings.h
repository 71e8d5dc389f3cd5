// What the operator chooses about drafting.
#pragma once

#include <cstdint>
#include <filesystem>
#include <optional>
#include <string>
#include <vector>

namespace outrider::config {

// --spec-type. Each of llama-server's ngram-* names means kNgram.
enum class DraftType : uint8_t { kNone, kMtp, kDspark, kDflash, kNgram };
enum class DraftPolicy : uint8_t { kAdaptive, kFixed };
enum class DraftSampling : uint8_t { kGreedy, kProbabilistic };

struct DraftSettings {
  static constexpr int kFixedLength = 3;
  static constexpr int kMaxLength = 15;

  std::filesystem::path model_path;   // -md
  std::string hub_model;              // -hfd; the program fetches it and fills in model_path
  std::optional<int> num_gpu_layers;  // -ngld; only compared with where the target went
  // The kinds that may be used. Empty takes the draft file's own, or else an embedded MTP head. kNone is only alone.
  std::vector<DraftType> types;
  std::optional<int> n_max;  // --spec-draft-n-max
  int n_min = 0;             // a shorter draft is dropped
  float p_min = 0;           // a draft is cut before the first token with less confidence
  DraftPolicy policy = DraftPolicy::kAdaptive;
  DraftSampling sampling = DraftSampling::kProbabilistic;

  // The longest draft wanted; the drafter may allow less.
  [[nodiscard]] int max_length() const {
    const int length = n_max.value_or(policy == DraftPolicy::kFixed ? kFixedLength : kMaxLength);
    return length < kMaxLength ? length : kMaxLength;
  }
  [[nodiscard]] bool is_off() const { return max_length() == 0 || (!types.empty() && types[0] == DraftType::kNone); }
};

}  // namespace outrider::config
