// The least that a template of each family holds.
#pragma once

#include <map>
#include <string>

namespace outrider::test {

// `call` may use c, the function; `turn` and `reply` are the openings of a message and of the reply.
inline std::string small_template(const std::string& turn, const std::string& call, const std::string& reply) {
  return "{% for t in tools or [] %}{{ t.function.name }};{% endfor %}{% for m in messages %}" + turn +
         "{{ m.content }}{% for c in m.tool_calls|map(attribute='function') %}" + call +
         "{% endfor %}|{% endfor %}{% if add_generation_prompt %}" + reply + "{% endif %}";
}

// By the name of the syntax, but for qwen3, which is hermes with reasoning that the model opens.
inline const std::map<std::string, std::string>& small_templates() {
  const std::string turn = "{{ m.role }}:";
  const std::string header = "<|start_header_id|>{{ m.role }}:";
  const std::string json = "{{ c.arguments|tojson }}";
  const std::string hermes = R"(<tool_call>{"name": "{{ c.name }}", "arguments": )" + json + "}</tool_call>";
  static const std::map<std::string, std::string> all = {
      {"hermes", small_template(turn, hermes, "assistant:")},
      {"qwen3", small_template(turn, hermes, "assistant:{% if enable_thinking is false %}<think></think>{% endif %}")},
      {"qwen3.5", small_template(turn,
                                 "<tool_call>\n<function={{ c.name }}>{% for k, v in c.arguments|items %}"
                                 "<parameter={{ k }}>{{ v }}</parameter>{% endfor %}</function></tool_call>",
                                 "assistant:<think>\n{% if enable_thinking is false %}</think>\n{% endif %}")},
      {"llama3", small_template(header, R"({"name": "{{ c.name }}", "parameters": )" + json + "}", "assistant:")},
      {"functionary-v3.1", small_template(header, "<function={{ c.name }}>" + json + "</function>", "assistant:")},
      {"functionary-v3.2", small_template(header, ">>>{{ c.name + '\n' + c.arguments }}", "assistant:>>>")},
      {"gemma4", small_template(turn, "<|tool_call>call:{{ c.name }}" + json + "<tool_call|>", "model:")},
      {"harmony", small_template(turn, "<|channel|>to={{ c.name }}" + json, "<|start|>assistant")},
  };
  return all;
}

}  // namespace outrider::test
