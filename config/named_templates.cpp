#include "config/named_templates.h"

#include <algorithm>
#include <array>

namespace outrider::config {
namespace {

constexpr const char* kChatMlTemplate =
    R"({% for m in messages %}{{ '<|im_start|>' ~ m.role ~ '\n' ~ m.content ~ '<|im_end|>\n' }}{% endfor %})"
    R"({% if add_generation_prompt %}{{ '<|im_start|>assistant\n' }}{% endif %})";

// The text around a message's content. All are Jinja string literals without their quotes.
struct Frame {
  std::string_view before;
  std::string_view after;
};

// A role without a frame is left out, and the chat then gives its text to the user.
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

std::optional<std::string> named_template(std::string_view name) {
  if (name == "chatml") return kChatMlTemplate;
  const auto format = std::ranges::find(kTurnFormats, name, &TurnFormat::name);
  return format == kTurnFormats.end() ? std::nullopt : std::optional(jinja_for(*format));
}

std::string template_names() {
  std::string names = "chatml";
  for (const TurnFormat& format : kTurnFormats) (names += ", ") += format.name;
  return names;
}

}  // namespace outrider::config
