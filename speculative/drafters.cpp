#include "speculative/drafters.h"

#include <spdlog/spdlog.h>

#include <algorithm>
#include <string>
#include <utility>

#include "engine/concat.h"
#include "engine/formats/printable.h"
#include "speculative/network_drafter.h"
#include "speculative/ngram_drafter.h"

namespace outrider::speculative {
namespace {

using config::DraftType;
using engine::concat;
using engine::ModelError;

const char* type_name(DraftType type) {
  switch (type) {
    case DraftType::kMtp:
      return "draft-mtp";
    case DraftType::kDspark:
      return "draft-dspark";
    case DraftType::kDflash:
      return "draft-dflash";
    case DraftType::kNgram:
      return "ngram";
    case DraftType::kNone:
      break;
  }
  return "none";
}

bool asks_for(const config::DraftSettings& settings, DraftType type) {
  return std::ranges::count(settings.types, type) > 0;
}

bool allows(const config::DraftSettings& settings, DraftType type) {
  return settings.types.empty() || asks_for(settings, type);
}

// Puts `origin` before the message of any ModelError.
template <typename Work>
auto naming(const std::string& origin, const Work& work) {
  try {
    return work();
  } catch (const ModelError& error) {
    throw ModelError(concat(origin, ": ", error.what()));
  }
}

std::string origin_of(const std::filesystem::path& path) { return "the draft " + path.string() + " cannot be used"; }

bool is_assistant(const engine::ModelFile& file) {
  return file.metadata().text("general.architecture") == "gemma4-assistant";
}

// A drafter with a cache of its own keeps to its file's types and RoPE, whatever the target's settings are.
DraftDescription describe_draft(const engine::ModelFile& file, const TargetHeader& target, DraftType type) {
  if (is_assistant(file)) return describe_assistant(file, target);
  const TargetHeader plain{target.file, target.model};
  return type == DraftType::kMtp ? describe_mtp(file, plain) : describe_block_draft(file, plain);
}

// So many of the target's first layers may be on the CPU while a network is on the GPU.
int max_host_layers(const engine::ModelDescription& network, int num_target_layers) {
  int result = num_target_layers;
  for (const engine::LayerDescription& layer : network.layers) {
    const auto& block = std::get<engine::AttentionBlock>(layer.mixer);
    if (block.reads_only) result = std::min(result, block.cache_layer);
  }
  return result;
}

class NetworkSource final : public engine::DrafterSource {
 public:
  NetworkSource(const engine::ModelFile& file, std::shared_ptr<const void> owner, std::string origin,
                const TargetHeader& target, DraftType type, int max_drafts)
      : file_(file),
        owner_(std::move(owner)),
        origin_(std::move(origin)),
        draft_(naming(origin_, [&] { return describe_draft(file, target, type); })),
        target_width_(target.model.width),
        num_target_layers_(static_cast<int>(target.model.layers.size())),
        max_drafts_(std::min(max_drafts, draft_.max_drafts)) {}

  [[nodiscard]] engine::DraftNeeds needs() const override {
    const auto* block = std::get_if<BlockDraft>(&draft_.parts);
    return {.max_drafts = max_drafts_,
            .network = &draft_.network,
            .feature_width = (block != nullptr ? static_cast<int>(block->taps.size()) : 2) * target_width_,
            .remembers_rows = block == nullptr,
            .num_token_ids = static_cast<int>(draft_.token_ids.size())};
  }

  [[nodiscard]] std::unique_ptr<engine::Drafter> load(const engine::DraftTarget& target) const override {
    // The split may be the plan's own choice, so this is no reason not to serve.
    if (const int most = max_host_layers(draft_.network, num_target_layers_);
        target.plan.placement.num_host_layers > most) {
      spdlog::warn(concat(origin_, ": it reads the cache of layer ", most,
                          ", which is on the CPU, so nothing is drafted; it needs -ngl ", num_target_layers_ - most,
                          " or more, or -ngl 0"));
      return nullptr;
    }
    const engine::DrafterInfo info{type_name(draft_.type), target.plan.drafts.max_drafts, /*is_on_device=*/true};
    auto make = draft_.type == DraftType::kMtp ? make_mtp_drafter : make_block_drafter;
    if (std::holds_alternative<Assistant>(draft_.parts)) make = make_assistant_drafter;
    return naming(origin_, [&] { return make(info, file_, draft_, target); });
  }

 private:
  const engine::ModelFile& file_;
  std::shared_ptr<const void> owner_;  // of the file, unless it is the target's
  std::string origin_;
  DraftDescription draft_;
  int target_width_;
  int num_target_layers_;
  int max_drafts_;
};

class NgramSource final : public engine::DrafterSource {
 public:
  explicit NgramSource(int max_drafts) : max_drafts_(max_drafts) {}

  [[nodiscard]] engine::DraftNeeds needs() const override {
    return {.max_drafts = max_drafts_, .host_bytes = NgramDrafter::host_bytes};
  }

  [[nodiscard]] std::unique_ptr<engine::Drafter> load(const engine::DraftTarget& target) const override {
    const engine::DrafterInfo info{type_name(DraftType::kNgram), target.plan.drafts.max_drafts};
    return std::make_unique<NgramDrafter>(info, target.plan.limits, target.ledger);
  }

 private:
  int max_drafts_;
};

}  // namespace

DraftType recognise_draft(const engine::ModelFile& file) {
  const std::string architecture = file.metadata().text("general.architecture").value_or("");
  if (architecture == "dflash") {
    return file.find_tensor("markov_w1.weight") != nullptr ? DraftType::kDspark : DraftType::kDflash;
  }
  const auto is_mtp = [](const engine::TensorInfo& tensor) { return tensor.name.ends_with(".nextn.eh_proj.weight"); };
  if (is_assistant(file) || std::ranges::any_of(file.tensors(), is_mtp)) return DraftType::kMtp;
  throw ModelError(concat("its architecture is ", engine::printable(architecture),
                          ", but a draft must be DSpark or DFlash (dflash), or hold an MTP head (qwen35, qwen35moe, "
                          "gemma4-assistant)"));
}

std::unique_ptr<engine::DrafterSource> read_drafter(const config::DraftSettings& settings,
                                                    std::shared_ptr<const engine::ModelFile> file,
                                                    const engine::ModelFile& target_file,
                                                    const engine::ModelDescription& target,
                                                    const config::ModelSettings& target_settings) {
  const engine::ModelFile& draft = *file;
  const std::string origin = origin_of(draft.path());
  const DraftType type = naming(origin, [&] { return recognise_draft(draft); });
  if (!allows(settings, type)) {
    throw engine::SettingsError(concat(origin, ": it is ", type_name(type), ", but --spec-type asks for ",
                                       type_name(settings.types.front()), "; without that flag the file decides"));
  }
  return std::make_unique<NetworkSource>(
      draft, std::move(file), origin, TargetHeader{target_file, target, target_settings}, type, settings.max_length());
}

std::unique_ptr<engine::DrafterSource> find_drafter(const config::EngineSettings& settings,
                                                    const engine::ModelFile& target_file,
                                                    const engine::ModelDescription& target) {
  const config::DraftSettings& draft = settings.draft;
  if (draft.is_off()) return nullptr;
  if (target.encoder) {
    if (!draft.model_path.empty() || !draft.types.empty()) spdlog::info("drafting is ignored: the model is an encoder");
    return nullptr;
  }
  if (!draft.model_path.empty()) {
    const auto open = [&] { return engine::open_model_file(draft.model_path); };
    return read_drafter(draft, naming(origin_of(draft.model_path), open), target_file, target, settings.model);
  }
  const TargetHeader header{target_file, target};
  if (allows(draft, DraftType::kMtp) && has_mtp_head(header)) {
    return std::make_unique<NetworkSource>(target_file, nullptr,
                                           "its MTP head cannot be used (--spec-type none leaves it out)", header,
                                           DraftType::kMtp, draft.max_length());
  }
  if (asks_for(draft, DraftType::kNgram)) return std::make_unique<NgramSource>(draft.max_length());
  if (draft.types.empty()) return nullptr;
  throw engine::SettingsError(concat("--spec-type ", type_name(draft.types.front()), " needs a draft file (-md), as ",
                                     target_file.path().string(), " holds no such drafter"));
}

}  // namespace outrider::speculative
