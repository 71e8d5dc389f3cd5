#include "server/chat/syntax.h"

#include <algorithm>

#include "server/chat/form.h"

namespace outrider::server::chat {
namespace {

using Body = Marker::Body;
using Effect = Marker::Effect;

Marker loose_call(std::string_view head, Body body, std::string_view tail, unsigned places = Marker::kAnywhere) {
  return {.head = head, .effect = Effect::kCall, .places = places, .body = body, .tail = tail};
}

Marker exact_call(std::string_view head, Body body, std::string_view tail, unsigned places = Marker::kAnywhere) {
  Marker marker = loose_call(head, body, tail, places);
  marker.is_enforced = true;
  return marker;
}

Family harmony() {
  return {.name = "harmony",
          .signature = {"<|start|>assistant", "<|channel|>"},
          .layout = Layout::kChannels,
          .call_opening = "<|channel|>commentary to=functions.*",
          .reasoning = {"<|channel|>analysis<|message|>", "<|end|>"},
          .markers = {exact_call("<|channel|>commentary to=functions.*~<|message|>", Body::kJson, ""),
                      exact_call("to=functions.*~<|message|>", Body::kJson, "", Marker::kAtStart),
                      loose_call("<|channel|>analysis to=functions.*~<|message|>", Body::kJson, ""),
                      {"<|channel|>analysis~<|message|>", Effect::kOpenReasoning},
                      {"<|channel|>commentary~<|message|>", Effect::kOpenAnswer},
                      {"<|channel|>final~<|message|>", Effect::kOpenAnswer},
                      {"<|start|>assistant", Effect::kRestart},
                      {"<|end|>", Effect::kRestart},
                      {"<|call|>", Effect::kRestart},
                      {"<|return|>", Effect::kEndReply}},
          .inner_words = "<|constrain|>",
          .end_words = {"<|call|>", "<|return|>"}};
}

Family gemma4() {
  return {.name = "gemma4",
          .signature = {"<|tool_call>call:"},
          .call_opening = "<|tool_call>call:*",
          .notation = engine::Notation::kGemma,
          .call_closing = "<tool_call|>",
          .trigger = "<|tool_call>call:",
          .reasoning = {"<|channel>thought", "<channel|>"},
          .markers = {exact_call("<|tool_call>call:*{", Body::kGemma, "^<tool_call|>"),
                      {"<|channel>thought", Effect::kOpenReasoning},
                      {"<channel|>", Effect::kOpenAnswer},
                      {"<|tool_response>", Effect::kEndReply, Marker::kOutsideReasoning}},
          .inner_words = "<|\"|>",
          .end_words = {"<|tool_response>", "<turn|>"}};
}

Family qwen_xml() {
  return {.name = "qwen3.5",
          .signature = {"<tool_call><function="},
          .call_opening = "<tool_call>\n<function=*>\n",
          .notation = engine::Notation::kXmlParameters,
          .call_closing = "</function>\n</tool_call>",
          .call_separator = "\n",
          .trigger = "<tool_call>\n<function=",
          .markers = {exact_call("<tool_call>\n<function=*>", Body::kXml, "^</tool_call>"),
                      loose_call("<tool_call>^<function=*>", Body::kXml, "^</tool_call>"),
                      loose_call("<function=*>", Body::kXml, "^</tool_call>", Marker::kOutsideReasoning)},
          .inner_words = "<parameter=</parameter></function>"};
}

Family hermes() {
  constexpr std::string_view kTail = "^}^</tool_call>";
  return {.name = "hermes",
          .signature = {"<tool_call>{\"", "</tool_call>"},
          .call_opening = "<tool_call>\n{\"name\": \"*\", \"arguments\": ",
          .call_closing = "}\n</tool_call>",
          .call_separator = "\n",
          .trigger = "<tool_call>\n{\"name\": \"",
          .markers = {exact_call("<tool_call>\n{\"name\": \"*\", \"arguments\": ", Body::kJson, kTail),
                      loose_call(R"(<tool_call>^{^"name"^:^"*"^,^"arguments"^:)", Body::kJson, kTail),
                      loose_call(R"(<tool_call>^{^"name"^:^"*"^,^"parameters"^:)", Body::kJson, kTail),
                      loose_call(R"(<tool_call>^{^"name"^:^"*")", Body::kEmpty, kTail),
                      loose_call(R"(<tool_call>^{^"arguments"^:)", Body::kJson, R"(^,^"name"^:^"*"^}^</tool_call>)")}};
}

Family functionary_v31() {
  return {.name = "functionary-v3.1",
          .signature = {"<function=probed_tool>{"},
          .call_opening = "<function=*>",
          .call_closing = "</function>",
          .trigger = "<function=*>",
          .markers = {exact_call("<function=*>", Body::kJson, "^</function>"), loose_call(kPythonTag, Body::kCode, "")},
          .end_words = {"<|eom_id|>"}};
}

// The prompt ends with the first >>>.
Family functionary_v32() {
  return {.name = "functionary-v3.2",
          .signature = {">>>probed_tool{"},
          .layout = Layout::kRecipients,
          .call_opening = "*\n",
          .call_separator = ">>>",
          .trigger = ">>>*\n",
          .markers = {{"all\n", Effect::kOpenAnswer, Marker::kAtStart},
                      {">>>all\n", Effect::kOpenAnswer},
                      exact_call("*\n", Body::kJson, "", Marker::kAtStart),
                      exact_call(">>>*\n", Body::kJson, "")}};
}

Family llama3() {
  constexpr unsigned kAtStart = Marker::kAtStart;
  return {
      .name = "llama3",
      .signature = {"<|start_header_id|>", R"({"name":"probed_tool","parameters":)"},
      .layout = Layout::kWholeReply,
      .call_opening = R"({"name": "*", "parameters": )",
      .call_closing = "}",
      .call_separator = "; ",
      .trigger = R"({"name": "*", "parameters": )",
      .markers = {exact_call(R"({"name": "*", "parameters": )", Body::kJson, "^}", kAtStart),
                  exact_call(R"(; {"name": "*", "parameters": )", Body::kJson, "^}", kAtStart),
                  loose_call(R"({^"name"^:^"*"^,^"parameters"^:)", Body::kJson, "^}", kAtStart),
                  loose_call(R"({^"name"^:^"*"^,^"arguments"^:)", Body::kJson, "^}", kAtStart),
                  loose_call(R"({^"type"^:^"function"^,^"name"^:^"*"^,^"parameters"^:)", Body::kJson, "^}", kAtStart),
                  loose_call("<|python_tag|>*.call(", Body::kKeywords, "", kAtStart),
                  {kPythonTag, Effect::kNothing, kAtStart}},
      .end_words = {"<|eom_id|>"}};
}

// The last has no signature, so it fits every template.
const std::vector<Family>& families() {
  static const std::vector<Family> all = {harmony(),         gemma4(),          qwen_xml(), hermes(),
                                          functionary_v31(), functionary_v32(), llama3(),   {.name = "plain"}};
  return all;
}

Syntax make_syntax(const Family& family, ReasoningTags tags) {
  Syntax syntax{.family = &family, .reasoning = family.reasoning, .markers = family.markers};
  if (syntax.reasoning.opening.empty() && !tags.opening.empty()) {
    syntax.reasoning = tags;
    syntax.markers.push_back({tags.opening, Effect::kOpenReasoning, Marker::kAtStart});
    syntax.markers.push_back({tags.closing, Effect::kOpenAnswer, Marker::kInReasoning});
  }
  return syntax;
}

bool holds(std::string_view text, std::string_view part) { return text.find(part) != std::string_view::npos; }

}  // namespace

bool Syntax::uses(std::string_view spelling) const {
  return holds(family->inner_words, spelling) || std::ranges::any_of(markers, [&](const Marker& marker) {
           return holds(marker.head, spelling) || holds(marker.tail, spelling);
         });
}

Syntax recognise_syntax(std::string_view template_source, std::string_view rendered_call) {
  std::string text = std::string(template_source).append(rendered_call);
  std::erase_if(text, is_space);
  const auto family = std::ranges::find_if(families(), [&](const Family& candidate) {
    return std::ranges::all_of(candidate.signature, [&](std::string_view part) { return holds(text, part); });
  });
  for (const ReasoningTags tags :
       {ReasoningTags{"<think>", "</think>"}, {"[THINK]", "[/THINK]"}, {"<seed:think>", "</seed:think>"}}) {
    if (holds(text, tags.opening) || holds(text, tags.closing)) return make_syntax(*family, tags);
  }
  return make_syntax(*family, {});
}

Syntax with_generic_calls(const Syntax& syntax) {
  static const Family generic = hermes();
  return make_syntax(generic, syntax.reasoning);
}

std::string spell(std::string_view text, std::string_view tool_name) {
  std::string spelled(text);
  if (const size_t star = spelled.find('*'); star != std::string::npos) spelled.replace(star, 1, tool_name);
  return spelled;
}

}  // namespace outrider::server::chat
