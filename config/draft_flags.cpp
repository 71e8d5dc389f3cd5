#include <algorithm>

#include "config/flag_groups.h"

namespace outrider::config {
namespace {

using Value = const FlagValue&;

void add_draft_type(DraftType type, std::vector<DraftType>& types) {
  std::erase(types, DraftType::kNone);
  if (std::ranges::count(types, type) == 0) types.push_back(type);
}

// Lists add up, but one that holds "none" replaces those before it.
void store_draft_types(Value list, std::vector<DraftType>& types) {
  using enum DraftType;
  bool holds_none = false;
  for (Value item : list.items()) {
    const auto type = item.choice<DraftType>({{"none", kNone},
                                              {"draft-mtp", kMtp},
                                              {"draft-dspark", kDspark},
                                              {"draft-dflash", kDflash},
                                              {"ngram-simple", kNgram},
                                              {"ngram-map-k", kNgram},
                                              {"ngram-map-k4v", kNgram},
                                              {"ngram-mod", kNgram},
                                              {"ngram-cache", kNgram}});
    holds_none = holds_none || type == kNone;
    add_draft_type(type, types);
  }
  if (holds_none) types = {kNone};
}

void add_drafter_flags(FlagSet& flags, DraftSettings& settings) {
  flags.add({.names = "-md --model-draft --spec-draft-model",
             .value_name = "PATH",
             .variables = "LLAMA_ARG_SPEC_DRAFT_MODEL LLAMA_ARG_MODEL_DRAFT",
             .help = "An MTP, DSpark or DFlash drafter's GGUF file",
             .store = [&](Value value) { settings.model_path = value.path(); },
             .rival = "--hf-repo-draft"});
  flags.add({.names = "-hfd -hfrd --hf-repo-draft --spec-draft-hf",
             .value_name = "OWNER/REPO[:QUANT]",
             .variables = "LLAMA_ARG_SPEC_DRAFT_HF_REPO LLAMA_ARG_HFD_REPO",
             .help = "Download the drafter from Hugging Face",
             .store = [&](Value value) { settings.hub_model = value.text(); },
             .rival = "--model-draft"});
  flags.add({"-ngld --gpu-layers-draft --n-gpu-layers-draft --spec-draft-ngl", "N", "LLAMA_ARG_N_GPU_LAYERS_DRAFT",
             "No effect: the drafter goes where the model is",
             [&](Value value) { settings.num_gpu_layers = read_gpu_layers(value); }});
  flags.add({.names = "--spec-type",
             .value_name = "TYPES",
             .variables = "LLAMA_ARG_SPEC_TYPE",
             .help = "none, draft-mtp, draft-dspark, draft-dflash or ngram-simple (default: the draft file's, or the "
                     "model's MTP head)",
             .store = [&](Value value) { store_draft_types(value, settings.types); },
             .adds_up = true});
  flags.add({"--spec-default", "", "", "The same as --spec-type ngram-simple",
             [&](Value) { add_draft_type(DraftType::kNgram, settings.types); }});
}

void add_draft_length_flags(FlagSet& flags, DraftSettings& settings) {
  flags.add({"--spec-policy", "adaptive|fixed", "OUTRIDER_ARG_SPEC_POLICY",
             "How a draft's length is chosen (default adaptive)", [&](Value value) {
               settings.policy =
                   value.choice<DraftPolicy>({{"adaptive", DraftPolicy::kAdaptive}, {"fixed", DraftPolicy::kFixed}});
             }});
  flags.add({"--spec-draft-n-max --draft-max --draft --draft-n", "N", "LLAMA_ARG_SPEC_DRAFT_N_MAX LLAMA_ARG_DRAFT_MAX",
             "Most tokens in a draft (default: 3 if fixed, else the drafter's limit)",
             [&](Value value) { settings.n_max = value.integer(0); }});
  flags.add({"--spec-draft-n-min --draft-min --draft-n-min", "N", "LLAMA_ARG_SPEC_DRAFT_N_MIN LLAMA_ARG_DRAFT_MIN",
             "Drop a draft with fewer tokens (default 0; more than 15 means 15)",
             [&](Value value) { settings.n_min = std::min(value.integer(0), DraftSettings::kMaxLength); }});
  flags.add({"--spec-draft-p-min --draft-p-min", "P", "LLAMA_ARG_SPEC_DRAFT_P_MIN LLAMA_ARG_DRAFT_P_MIN",
             "Cut a draft before a token with less confidence (default 0)",
             [&](Value value) { settings.p_min = value.number(0, 1); }});
  flags.add({"--spec-draft-sampling", "greedy|probabilistic", "LLAMA_ARG_SPEC_DRAFT_SAMPLING",
             "How drafts are drawn; the output is the same (default probabilistic)", [&](Value value) {
               settings.sampling = value.choice<DraftSampling>(
                   {{"greedy", DraftSampling::kGreedy}, {"probabilistic", DraftSampling::kProbabilistic}});
             }});
}

}  // namespace

void add_draft_flags(FlagSet& flags, DraftSettings& settings) {
  flags.begin_section("Drafting");
  add_drafter_flags(flags, settings);
  add_draft_length_flags(flags, settings);
}

}  // namespace outrider::config
