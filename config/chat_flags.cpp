#include <nlohmann/json.hpp>

#include "config/flag_groups.h"
#include "config/named_templates.h"
#include "config/words.h"

namespace outrider::config {
namespace {

using Value = const FlagValue&;
using Json = nlohmann::ordered_json;

// llama-server also takes the names of formats that it has built in.
std::string read_template(Value value) {
  if (const std::optional<std::string> source = named_template(value.word())) return *source;
  if (!value.text().empty() && value.text().find('{') == std::string::npos) {
    value.expect("Jinja text or one of " + template_names() +
                 " (a file goes to --chat-template-file, and no flag takes the model's own)");
  }
  return value.text();
}

Json read_variables(Value value) {
  constexpr int kMaxDepth = 64;  // writing JSON recurses
  const auto limit_depth = [&value](int depth, Json::parse_event_t, const Json&) {
    if (depth > kMaxDepth) value.refuse("nests more than " + std::to_string(kMaxDepth) + " levels deep");
    return true;
  };
  Json variables = Json::parse(value.text(), limit_depth, /*allow_exceptions=*/false);
  if (!variables.is_object()) value.expect(R"(a JSON object such as '{"enable_thinking": false}')");
  return variables;
}

void merge_variables(const Json& added, std::string& variables) {
  Json merged = variables.empty() ? Json::object() : Json::parse(variables);
  merged.update(added);
  variables = merged.dump();
}

// Templates have several names for this.
Json preserving_variables(bool preserves) {
  return {{"preserve_reasoning", preserves},
          {"preserve_thinking", preserves},
          {"clear_thinking", !preserves},
          {"truncate_history_thinking", !preserves},
          {"drop_thinking", !preserves}};
}

void add_template_flags(FlagSet& flags, ChatSettings& settings) {
  flags.add({"--chat-template", "JINJA", "LLAMA_ARG_CHAT_TEMPLATE",
             "A template in place of the model's, or a name such as chatml",
             [&](Value value) { settings.template_source = read_template(value); }});
  flags.add({"--chat-template-file", "FILE", "LLAMA_ARG_CHAT_TEMPLATE_FILE", "The same, from a file", [&](Value file) {
               settings.template_source = flags.read_text(file);
               if (trim(settings.template_source).empty()) file.refuse("names an empty file");
             }});
  flags.add({.names = "--chat-template-kwargs",
             .value_name = "JSON",
             .variables = "LLAMA_ARG_CHAT_TEMPLATE_KWARGS LLAMA_CHAT_TEMPLATE_KWARGS",
             .help = "An object of variables for the template",
             .store = [&](Value value) { merge_variables(read_variables(value), settings.template_variables); },
             .adds_up = true});
  flags.add({"--prefill-assistant | --no-prefill-assistant", "", "LLAMA_ARG_PREFILL_ASSISTANT",
             "Continue a last message that is the assistant's (default on)",
             [&](Value value) { settings.continues_last_message = value.is_on(); }});
}

void add_reasoning_flags(FlagSet& flags, ChatSettings& settings) {
  flags.add({"-rea --reasoning", "[on|off|auto]", "LLAMA_ARG_REASONING",
             "Whether the model reasons before it answers (default auto: as the template has it)",
             [&](Value value) { settings.reasoning = value.on_off_or_auto(); }});
  flags.add({"--reasoning-effort", "LEVEL", "LLAMA_ARG_REASONING_EFFORT", "For the template, such as low or high",
             [&](Value value) {
               const std::string level = value.word();
               if (level.find_first_not_of("abcdefghijklmnopqrstuvwxyz0123456789_-") != std::string::npos) {
                 value.expect("a word such as low, medium or high");
               }
               settings.reasoning_effort = level == "default" ? "" : level;
             }});
  flags.add({"--reasoning-budget", "N", "LLAMA_ARG_THINK_BUDGET", "Most tokens of reasoning (default -1: no limit)",
             [&](Value value) { settings.reasoning_budget_tokens = value.integer(-1); }});
  flags.add({"--reasoning-format", "deepseek|none", "LLAMA_ARG_THINK",
             "Return reasoning as reasoning_content (default), or leave it in the content", [&](Value value) {
               settings.extracts_reasoning =
                   value.choice<bool>({{"auto", true}, {"deepseek", true}, {"deepseek-legacy", true}, {"none", false}});
               if (value.word() == "deepseek-legacy") flags.ignore(value, "deepseek-legacy works as deepseek does");
             }});
  flags.add({"--reasoning-preserve | --no-reasoning-preserve", "", "LLAMA_ARG_REASONING_PRESERVE",
             "Tell the template to keep the reasoning of earlier turns, or not to (default: as the template has it)",
             [&](Value value) { merge_variables(preserving_variables(value.is_on()), settings.template_variables); }});
}

}  // namespace

void add_chat_flags(FlagSet& flags, ChatSettings& settings) {
  flags.begin_section("Chat");
  add_template_flags(flags, settings);
  add_reasoning_flags(flags, settings);
}

}  // namespace outrider::config
