#include "config/adapter_limits.h"
#include "config/flag_groups.h"

namespace outrider::config {
namespace {

// Earlier versions of llama-server took the scale as an argument of its own, which comes here as the next item.
void store_scaled_adapters(const FlagValue& list, std::vector<AdapterSetting>& adapters) {
  const auto read_scale = [](const FlagValue& value) { return value.number(-kMaxAdapterScale, kMaxAdapterScale); };
  const std::vector<FlagValue> items = list.items();
  if (items.size() == 2 && items[1].try_number()) return adapters.push_back({items[0].path(), read_scale(items[1])});
  for (const FlagValue& item : items) {
    const std::string_view text = item.text();
    const size_t colon = text.rfind(':');  // a path may hold others
    if (colon == std::string_view::npos || colon == 0) item.expect("PATH:SCALE");
    adapters.push_back(
        {item.with_text(text.substr(0, colon)).path(), read_scale(item.with_text(text.substr(colon + 1)))});
  }
}

}  // namespace

void add_adapter_flags(FlagSet& flags, std::vector<AdapterSetting>& adapters) {
  flags.add({.names = "--lora",
             .value_name = "PATHS",
             .help = "LoRA adapters, as GGUF files or peft folders, with commas between them",
             .store =
                 [&](const FlagValue& list) {
                   for (const FlagValue& item : list.items()) adapters.push_back({item.path()});
                 },
             .adds_up = true});
  flags.add({.names = "--lora-scaled",
             .value_name = "PATH:SCALE,...",
             .help = "The same, with another scale than 1",
             .store = [&](const FlagValue& list) { store_scaled_adapters(list, adapters); },
             .adds_up = true});
}

}  // namespace outrider::config
