#include "server/chat/named_templates.h"

#include <algorithm>
#include <array>

#include "server/chat/template_error.h"

namespace outrider::server {
namespace {

// The text around a message's content. All are Jinja string literals without their quotes.
struct Frame {
  std::string_view before;
  std::string_view after;
};

// A role without a frame is left out, and PromptWriter then gives its text to the user.
struct TurnFormat {
  std::string_view name;
  Frame system;
  Frame user;
  Frame assistant;
  std::string_view reply_opening;
  bool trims = false;
};

constexpr auto kTurnFormats = std::to_array<TurnFormat>({
    {"command-r",
     {"<|START_OF_TURN_TOKEN|><|SYSTEM_TOKEN|>", "<|END_OF_TURN_TOKEN|>"},
     {"<|START_OF_TURN_TOKEN|><|USER_TOKEN|>", "<|END_OF_TURN_TOKEN|>"},
     {"<|START_OF_TURN_TOKEN|><|CHATBOT_TOKEN|>", "<|END_OF_TURN_TOKEN|>"},
     "<|START_OF_TURN_TOKEN|><|CHATBOT_TOKEN|>",
     true},
    {"deepseek", {"", ""}, {"### Instruction:\n", "\n"}, {"### Response:\n", "\n<|EOT|>\n"}, "### Response:\n"},
    {"deepseek2", {"", "\n\n"}, {"User: ", "\n\n"}, {"Assistant: ", "<｜end▁of▁sentence｜>"}, "Assistant:"},
    {"deepseek3", {"", "\n\n"}, {"<｜User｜>", ""}, {"<｜Assistant｜>", "<｜end▁of▁sentence｜>"}, "<｜Assistant｜>"},
    {"falcon3", {"<|system|>\n", "\n"}, {"<|user|>\n", "\n"}, {"<|assistant|>\n", "\n"}, "<|assistant|>\n"},
    {"gemma",
     {},
     {"<start_of_turn>user\n", "<end_of_turn>\n"},
     {"<start_of_turn>model\n", "<end_of_turn>\n"},
     "<start_of_turn>model\n",
     true},
    {"granite",
     {"<|start_of_role|>system<|end_of_role|>", "<|end_of_text|>\n"},
     {"<|start_of_role|>user<|end_of_role|>", "<|end_of_text|>\n"},
     {"<|start_of_role|>assistant<|end_of_role|>", "<|end_of_text|>\n"},
     "<|start_of_role|>assistant<|end_of_role|>"},
    {"llama2", {}, {"[INST] ", " [/INST]"}, {"", "</s>"}, ""},
    {"llama3",
     {"<|start_header_id|>system<|end_header_id|>\n\n", "<|eot_id|>"},
     {"<|start_header_id|>user<|end_header_id|>\n\n", "<|eot_id|>"},
     {"<|start_header_id|>assistant<|end_header_id|>\n\n", "<|eot_id|>"},
     "<|start_header_id|>assistant<|end_header_id|>\n\n",
     true},
    {"mistral-v1", {}, {" [INST] ", " [/INST]"}, {" ", "</s>"}, ""},
    {"mistral-v3", {}, {"[INST] ", "[/INST]"}, {" ", "</s>"}, ""},
    {"mistral-v3-tekken", {}, {"[INST]", "[/INST]"}, {"", "</s>"}, ""},
    {"mistral-v7", {"[SYSTEM_PROMPT] ", "[/SYSTEM_PROMPT]"}, {"[INST] ", "[/INST]"}, {" ", "</s>"}, ""},
    {"mistral-v7-tekken", {"[SYSTEM_PROMPT]", "[/SYSTEM_PROMPT]"}, {"[INST]", "[/INST]"}, {"", "</s>"}, ""},
    {"openchat",
     {"", "<|end_of_turn|>"},
     {"GPT4 Correct User: ", "<|end_of_turn|>"},
     {"GPT4 Correct Assistant: ", "<|end_of_turn|>"},
     "GPT4 Correct Assistant:"},
    {"phi3",
     {"<|system|>\n", "<|end|>\n"},
     {"<|user|>\n", "<|end|>\n"},
     {"<|assistant|>\n", "<|end|>\n"},
     "<|assistant|>\n"},
    {"phi4",
     {"<|im_start|>system<|im_sep|>", "<|im_end|>"},
     {"<|im_start|>user<|im_sep|>", "<|im_end|>"},
     {"<|im_start|>assistant<|im_sep|>", "<|im_end|>"},
     "<|im_start|>assistant<|im_sep|>"},
    {"vicuna", {"", "\n\n"}, {"USER: ", "\n"}, {"ASSISTANT: ", "</s>\n"}, "ASSISTANT:"},
    {"vicuna-orca", {"SYSTEM: ", "\n"}, {"USER: ", "\n"}, {"ASSISTANT: ", "</s>\n"}, "ASSISTANT:"},
    {"zephyr",
     {"<|system|>\n", "<|endoftext|>\n"},
     {"<|user|>\n", "<|endoftext|>\n"},
     {"<|assistant|>\n", "<|endoftext|>\n"},
     "<|assistant|>\n"},
});

std::string jinja_for(const TurnFormat& format) {
  const auto print = [](std::string_view text) { return "{{ '" + std::string(text) + "' }}"; };
  const auto turn = [&](const std::string& role, const Frame& frame) -> std::string {
    if (frame.before.data() == nullptr) return "";
    return "{% if message.role == '" + role + "' %}" + print(frame.before) + "{{ message.content" +
           (format.trims ? "|trim }}" : " }}") + print(frame.after) + "{% endif %}";
  };
  return "{% for message in messages %}" + turn("system", format.system) + turn("user", format.user) +
         turn("assistant", format.assistant) + "{% endfor %}{% if add_generation_prompt %}" +
         print(format.reply_opening) + "{% endif %}";
}

}  // namespace

std::string resolve_template(std::string_view name_or_source) {
  constexpr std::string_view kByteOrderMark = "\xEF\xBB\xBF";
  if (name_or_source.starts_with(kByteOrderMark)) name_or_source.remove_prefix(kByteOrderMark.size());
  if (name_or_source.find('{') != std::string_view::npos) return std::string(name_or_source);

  std::string name;
  for (const char byte : name_or_source.substr(0, 100)) {
    if (byte > ' ') name += byte >= 'A' && byte <= 'Z' ? static_cast<char>(byte - 'A' + 'a') : byte;
  }
  if (name == "chatml") return "";  // ChatTemplate's own
  const auto format = std::ranges::find(kTurnFormats, name, &TurnFormat::name);
  if (format != kTurnFormats.end()) return jinja_for(*format);
  std::string names = "chatml";
  for (const TurnFormat& known : kTurnFormats) (names += ", ") += known.name;
  throw TemplateError("'" + name + "' is neither Jinja nor one of these names: " + names);
}

}  // namespace outrider::server
