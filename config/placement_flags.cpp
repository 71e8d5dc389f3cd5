// llama-server's flags describe a split over several GPUs. Those that come down to one GPU choose it.
#include <algorithm>
#include <memory>

#include "config/flag_groups.h"

namespace outrider::config {
namespace {

using Value = const FlagValue&;

constexpr const char* kSplitRefusal =
    "is not supported with several GPUs: a model runs on one. Choose it with -dev CUDAn, or run a server on each";

struct GpuChoice {
  std::optional<FlagValue> devices;  // -dev
  std::optional<FlagValue> shares;   // -ts
  std::optional<FlagValue> main;     // -mg: a position in -dev
  bool may_split = true;             // -sm
  std::vector<size_t> reserves;      // --fit-target: in bytes, by position
};

std::vector<int> read_gpu_indices(Value devices) {
  constexpr std::string_view kPrefix = "cuda";
  std::vector<int> indices;
  for (Value device : devices.items()) {
    const std::string name = device.word();
    const size_t digits_at = kPrefix.size() + (name.starts_with("cuda:") ? 1 : 0);
    const int index =
        name.starts_with(kPrefix) ? device.with_text(name.substr(digits_at)).try_integer().value_or(-1) : -1;
    if (index < 0 || index > kMaxGpuIndex) device.expect("none, or a GPU such as CUDA0");
    indices.push_back(index);
  }
  if (indices.empty()) devices.expect("none, or a GPU such as CUDA0");
  return indices;
}

// Empty if every share is 0, which leaves the split to llama-server.
std::optional<size_t> position_of_only_share(Value shares) {
  std::optional<size_t> position;
  const std::vector<FlagValue> items = shares.items(",/");
  for (size_t i = 0; i < items.size(); ++i) {
    if (items[i].number(0, 1e9F) == 0) continue;
    if (position) shares.refuse(kSplitRefusal);
    position = i;
  }
  return position;
}

// The GPU's position among those of -dev, or among all.
size_t choose_position(const GpuChoice& choice, size_t num_devices) {
  if (choice.may_split && choice.shares) {
    if (const std::optional<size_t> position = position_of_only_share(*choice.shares)) {
      if (*position >= num_devices) choice.shares->refuse("gives the model to a GPU that -dev does not list");
      return *position;
    }
  }
  if (choice.may_split && choice.devices && num_devices > 1) choice.devices->refuse(kSplitRefusal);
  if (!choice.main || (choice.may_split && num_devices == 1)) return 0;
  return choice.main->integer(0, static_cast<int>(num_devices) - 1);
}

void apply_gpu_choice(const GpuChoice& choice, EngineSettings& settings) {
  const bool lists_none = choice.devices && choice.devices->word() == "none";
  if (lists_none || (!choice.may_split && choice.main && choice.main->try_integer() == -1)) settings.num_gpu_layers = 0;
  size_t position = 0;
  if (settings.num_gpu_layers != 0) {
    const std::vector<int> indices = choice.devices ? read_gpu_indices(*choice.devices) : std::vector<int>();
    position = choose_position(choice, indices.empty() ? kMaxGpuIndex + 1 : indices.size());
    settings.gpu_index = indices.empty() ? static_cast<int>(position) : indices[position];
  }
  if (!choice.reserves.empty()) {
    settings.memory.reserve_bytes = choice.reserves[std::min(position, choice.reserves.size() - 1)];
  }
}

void store_split_mode(FlagSet& flags, Value mode, GpuChoice& choice) {
  choice.may_split = mode.choice<bool>({{"none", false}, {"layer", true}, {"row", true}, {"tensor", true}});
  if (mode.word() == "row" || mode.word() == "tensor") mode.refuse(mode.word() + " " + kSplitRefusal);
  if (choice.may_split) flags.ignore(mode, "a model runs on one GPU");
}

}  // namespace

std::optional<int> read_gpu_layers(const FlagValue& value) {
  const std::optional<int> count = value.try_integer();
  if (value.word() == "auto" || count == -1) return std::nullopt;
  if (value.word() == "all") return kMaxCount;
  if (!count) value.expect("a whole number, all or auto");
  return *count < 0 ? kMaxCount : *count;
}

void add_placement_flags(FlagSet& flags, EngineSettings& settings) {
  constexpr int kMaxWaitSeconds = 86400;
  const auto choice = std::make_shared<GpuChoice>();
  flags.begin_section("Placement");
  flags.add({"-ngl --gpu-layers --n-gpu-layers", "N", "LLAMA_ARG_N_GPU_LAYERS",
             "Layers on the GPU: a number, all, or auto (default), which is as many as fit",
             [&](Value value) { settings.num_gpu_layers = read_gpu_layers(value); }});
  flags.add({"-dev --device", "CUDAn|none", "LLAMA_ARG_DEVICE", "The GPU (default CUDA0); none is -ngl 0",
             [choice](Value value) { choice->devices = value; }});
  flags.add({"-mg --main-gpu", "INDEX", "LLAMA_ARG_MAIN_GPU", "The GPU, by its position in -dev or among all",
             [choice](Value value) {
               static_cast<void>(value.integer(-1, kMaxGpuIndex));
               choice->main = value;
             }});
  flags.add({"-sm --split-mode", "none|layer", "LLAMA_ARG_SPLIT_MODE", "With none, -mg chooses among several of -dev",
             [&flags, choice](Value value) { store_split_mode(flags, value, *choice); }});
  flags.add({"-ts --tensor-split", "SHARES", "LLAMA_ARG_TENSOR_SPLIT",
             "The GPU, as the only share above 0, such as 0,1", [choice](Value value) { choice->shares = value; }});
  flags.add({"-fitt --fit-target", "MiB", "LLAMA_ARG_FIT_TARGET",
             "Memory to leave to others in each pool (default: by the pool's size)", [choice](Value value) {
               for (Value item : value.items(",/")) choice->reserves.push_back(item.num_bytes(kMebibyte));
             }});
  flags.add({"--gpu-wait", "SECONDS", "OUTRIDER_ARG_GPU_WAIT",
             "How long to wait for the driver if -ngl asks for the GPU (default 10)",
             [&](Value value) { settings.gpu_wait_seconds = value.integer(0, kMaxWaitSeconds); }});
  flags.on_finish([choice, &settings] { apply_gpu_choice(*choice, settings); });
}

}  // namespace outrider::config
