// Slots, and what happens when a sequence's context is full.
#include "config/flag_groups.h"

namespace outrider::config {

void add_slot_flags(FlagSet& flags, ServerSettings& settings) {
  flags.begin_section("Slots and long replies");
  flags.add({"--slots | --no-slots", "", "LLAMA_ARG_ENDPOINT_SLOTS", "Serve GET /slots (default on)",
             [&](const FlagValue& value) { settings.lists_slots = value.is_on(); }});
  flags.add({"--slot-save-path", "FOLDER", "LLAMA_ARG_SLOT_SAVE_PATH", "Let clients save and restore slots here",
             [&](const FlagValue& value) { settings.slot_folder = value.word().empty() ? "" : value.path(); }});
  flags.add({"--context-shift | --no-context-shift", "", "LLAMA_ARG_CONTEXT_SHIFT",
             "When the context is full, drop old tokens and go on (default off)",
             [&](const FlagValue& value) { settings.defaults.shifts_context = value.is_on(); }});
  flags.add({"--keep", "N", "", "First tokens that a shift never drops (default 0; -1 is the prompt)",
             [&](const FlagValue& value) { settings.defaults.num_kept_tokens = value.integer(-1); }});
}

}  // namespace outrider::config
