// The list of cases, and the shapes that several ops' cases share.
#pragma once

#include <array>

#include "kernels/selftest/trial.h"

namespace outrider::kernels::selftest {

enum class Size : uint8_t { kSmall, kLarge };

struct Case {
  std::string name;  // "op/variant", with nothing that a shell would need quoted
  Size size;
  std::function<void(Trial&)> run;
  bool host_only = false;  // a shape that no published model has, and that a GPU need not run
};

// Adds a case that calls check(trial, parameters).
template <typename Parameters>
void add_case(std::vector<Case>& cases, const std::string& name, Size size, void (*check)(Trial&, const Parameters&),
              const std::type_identity_t<Parameters>& parameters) {
  cases.push_back({name, size, [=](Trial& trial) { check(trial, parameters); }});
}

void add_product_cases(std::vector<Case>& cases);
void add_elementwise_cases(std::vector<Case>& cases);
void add_token_cases(std::vector<Case>& cases);
void add_attention_cases(std::vector<Case>& cases);
void add_delta_net_cases(std::vector<Case>& cases);
void add_expert_cases(std::vector<Case>& cases);
void add_adapter_cases(std::vector<Case>& cases);
void add_layer_cases(std::vector<Case>& cases);
void add_sampling_cases(std::vector<Case>& cases);
void add_encoder_cases(std::vector<Case>& cases);
void add_pair_cases(std::vector<Case>& cases);
void add_draft_cases(std::vector<Case>& cases);
void add_verification_cases(std::vector<Case>& cases);

// Draws inputs until the last expert chosen leads the next by ten times what rounding can move a router logit.
Table inputs_without_near_ties(Random& random, const RandomMatrix& router, std::span<const float> bias,
                               const ExpertsShape& shape, int num_rows);

// Qwen3.5's dense 27B and its 35B-A3B.
struct ModelShape {
  const char* name;
  int width;
  AttentionShape attention;
  DeltaNetShape delta_net;
};

inline constexpr ModelShape kDenseModel{"27b", 5120, {24, 4, 256, true}, {16, 48, 128, 4}};
inline constexpr ModelShape kExpertModel{"35b-a3b", 2048, {16, 2, 256, true}, {16, 32, 128, 4}};
inline constexpr std::array kModels{kDenseModel, kExpertModel};
inline constexpr int kModelVocabSize = 248'320;
// Q4_K_M files hold value and down projections in either type, by layer.
inline constexpr std::array kModelTypes{DType::kQ4_K, DType::kQ6_K};

inline std::string type_name(DType type) { return std::string(dtype_info(type).name); }

}  // namespace outrider::kernels::selftest
