// --n-cpu-moe, and the flags that can say the same. The patterns of -ot are tried on the usual tensor names, and taken
// if they select all experts of the first layers and nothing else.
#define PCRE2_CODE_UNIT_WIDTH 8
#include <pcre2.h>

#include <algorithm>
#include <memory>
#include <new>

#include "config/flag_groups.h"
#include "config/words.h"

namespace outrider::config {
namespace {

using Value = const FlagValue&;

constexpr int kNumTriedLayers = 128;  // more than any model has
constexpr std::string_view kExpertTensors = "ffn_gate_exps ffn_up_exps ffn_down_exps";
constexpr std::string_view kOtherLayerTensors =
    "attn_norm attn_q attn_k attn_v attn_qkv attn_gate attn_output attn_q_norm attn_k_norm post_attention_norm "
    "ffn_norm ffn_gate ffn_up ffn_down ffn_gate_inp ffn_gate_inp_shexp ffn_gate_shexp ffn_up_shexp ffn_down_shexp "
    "ssm_alpha ssm_beta ssm_conv1d ssm_norm ssm_out";
constexpr std::string_view kOuterTensors = "token_embd output_norm output";

[[noreturn]] void refuse_override(Value rule) {
  rule.refuse("is not supported, unless it puts just the first layers' experts on the CPU; use --n-cpu-moe N");
}

class TensorPattern {
 public:
  // `rule` is PATTERN=CPU.
  explicit TensorPattern(Value rule) : rule_(rule) {
    constexpr size_t kMaxPatternBytes = 4096;
    constexpr uint32_t kMaxSteps = 10000;
    const size_t length = rule.text().find('=');
    if (length > kMaxPatternBytes) rule.expect("PATTERN=CPU");
    if (lower_case(rule.text().substr(length + 1)) != "cpu") refuse_override(rule);
    int error = 0;
    size_t offset = 0;
    code_.reset(pcre2_compile(reinterpret_cast<PCRE2_SPTR>(rule.text().data()), length, 0, &error, &offset, nullptr));
    if (!code_) rule.expect("a regular expression before =CPU");
    if (!match_ || !limits_) throw std::bad_alloc();
    pcre2_set_match_limit(limits_.get(), kMaxSteps);
  }

  [[nodiscard]] bool selects(const std::string& tensor) const {
    const int result = pcre2_match(code_.get(), reinterpret_cast<PCRE2_SPTR>(tensor.data()), tensor.size(), 0, 0,
                                   match_.get(), limits_.get());
    if (result < 0 && result != PCRE2_ERROR_NOMATCH) rule_.refuse("has a pattern that takes too long to match");
    return result >= 0;
  }

 private:
  template <typename Resource>
  using Owned = std::unique_ptr<Resource, void (*)(Resource*)>;

  FlagValue rule_;
  Owned<pcre2_code> code_{nullptr, pcre2_code_free};
  Owned<pcre2_match_data> match_{pcre2_match_data_create(1, nullptr), pcre2_match_data_free};
  Owned<pcre2_match_context> limits_{pcre2_match_context_create(nullptr), pcre2_match_context_free};
};

// The number of first layers whose experts are on the CPU, if the rules add to `num_cpu_layers` of them.
int count_cpu_layers(const std::vector<FlagValue>& rules, int num_cpu_layers) {
  const std::vector<TensorPattern> patterns(rules.begin(), rules.end());
  const auto count_selected = [&patterns](const std::string& prefix, std::string_view tensors) {
    return std::ranges::count_if(split_words(tensors), [&](std::string_view tensor) {
      const std::string name = prefix + std::string(tensor) + ".weight";
      return std::ranges::any_of(patterns, [&](const TensorPattern& pattern) { return pattern.selects(name); });
    });
  };
  if (count_selected("", kOuterTensors) > 0) refuse_override(rules.front());
  for (int layer = 0; layer < kNumTriedLayers; ++layer) {
    const std::string prefix = "blk." + std::to_string(layer) + ".";
    if (count_selected(prefix, kOtherLayerTensors) > 0) refuse_override(rules.front());
    const ptrdiff_t num_selected = count_selected(prefix, kExpertTensors);
    if (layer < num_cpu_layers || num_selected == 0) continue;
    if (layer > num_cpu_layers || num_selected < std::ssize(split_words(kExpertTensors)))
      refuse_override(rules.front());
    ++num_cpu_layers;
  }
  return num_cpu_layers == kNumTriedLayers ? kMaxCount : num_cpu_layers;
}

}  // namespace

// As in llama-server, the three flags add to each other.
void add_expert_flags(FlagSet& flags, int& num_cpu_expert_layers) {
  constexpr size_t kMaxRules = kNumTriedLayers;
  flags
      .add({"-ncmoe --n-cpu-moe", "N", "LLAMA_ARG_N_CPU_MOE", "Keep the experts of the first N layers on the CPU",
            [&](Value value) { num_cpu_expert_layers = std::max(num_cpu_expert_layers, value.integer(0)); }})
      .rival = "--cpu-moe";
  flags.add({"-cmoe --cpu-moe", "", "LLAMA_ARG_CPU_MOE", "Keep all experts on the CPU",
             [&](Value) { num_cpu_expert_layers = kMaxCount; }});

  const auto rules = std::make_shared<std::vector<FlagValue>>();
  const auto store_rules = [rules](Value list) {
    for (Value rule : list.items()) {
      if (rules->size() == kMaxRules) list.refuse("has more than " + std::to_string(kMaxRules) + " patterns");
      rules->push_back(rule);
    }
  };
  flags
      .add({"-ot --override-tensor", "PATTERN=CPU", "LLAMA_ARG_OVERRIDE_TENSOR",
            "Taken where it means one of those two, as exps=CPU does", store_rules})
      .adds_up = true;
  flags.on_finish([rules, &num_cpu_expert_layers] {
    if (!rules->empty()) num_cpu_expert_layers = count_cpu_layers(*rules, num_cpu_expert_layers);
  });
}

}  // namespace outrider::config
