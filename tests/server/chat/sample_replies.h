// Replies to question_with_tools(), and how each is split.
#pragma once

#include <string>
#include <vector>

namespace outrider::test {

struct SampleReply {
  std::string family;
  std::string text;
  std::string split;
};

inline std::string hermes_call(const std::string& name, const std::string& arguments) {
  return "<tool_call>\n{\"name\": \"" + name + "\", \"arguments\": " + arguments + "}\n</tool_call>";
}

inline std::string xml_call(const std::string& name, const std::string& key, const std::string& value) {
  return "<tool_call>\n<function=" + name + ">\n<parameter=" + key + ">\n" + value +
         "\n</parameter>\n</function>\n</tool_call>";
}

// As the models are trained to write them, so sampling must allow them all.
inline std::vector<SampleReply> well_formed_replies() {
  const std::string get = R"(call[get]arguments[{"n": 1}])";
  const std::string compact_get = R"(call[get]arguments[{"n":1}])";
  const std::string get_all = "call[get_all]arguments[{}]";
  const std::string hermes_get = hermes_call("get", R"({"n": 1})");
  const std::string analysis = "<|channel|>analysis<|message|>Hm.<|end|><|start|>assistant";
  return {
      {"hermes", " Yes. 世界\n", "text[ Yes. 世界\n]"},
      {"hermes", "Wait.\n" + hermes_get + "\n" + hermes_call("get_all", "{}"), "text[Wait.]" + get + get_all},
      {"hermes", "A\n" + hermes_get + "\nB", "text[A]" + get + "text[\nB]"},
      {"hermes", hermes_call("write", R"({"text": "}\" \\"})"), R"(call[write]arguments[{"text": "}\" \\"}])"},
      {"qwen3", "<think>\nHm.\n\nSo.\n</think>\n\nYes.", "think[Hm.\n\nSo.]text[Yes.]"},
      {"qwen3", "<think>\nHm.\n</think>\n\n" + hermes_get, "think[Hm.]" + get},
      {"qwen3", "<think>\nHm.\n" + hermes_get, "think[Hm.]" + get},
      {"qwen3", "Write <think> first.", "text[Write <think> first.]"},
      {"qwen3.5", "Hm.\n</think>\n\nYes.", "think[Hm.]text[Yes.]"},
      {"qwen3.5", "Hm.\n" + xml_call("get", "n", "1"), "think[Hm.]" + compact_get},
      {"qwen3.5",
       "</think>\n\n" + xml_call("write", "text", "1") + "\n<tool_call>\n<function=get_all>\n</function>\n</tool_call>",
       R"(call[write]arguments[{"text":"1"}])" + get_all},
      {"qwen3.5", "</think>" + xml_call("write", "text", "\n \"é\" </parameter>\\\n"),
       R"(call[write]arguments[{"text":"\n \"é\" </parameter>\\\n"}])"},
      {"llama3", R"({"name": "get", "parameters": {"n": 1}})", get},
      {"llama3", R"(<|python_tag|>{"name": "get", "parameters": {"n": 1}}; {"name": "get_all", "parameters": {}})",
       get + get_all},
      {"llama3", R"({"name": "Ann", "age": 3})", R"(text[{"name": "Ann", "age": 3}])"},
      {"functionary-v3.1", R"(Wait.<function=get>{"n": 1}</function><function=get_all>{}</function>)",
       "text[Wait.]" + get + get_all},
      {"functionary-v3.2", "all\n>>> get(1)\n2", "text[>>> get(1)\n2]"},
      {"functionary-v3.2", "get_all\n{}>>>get\n{\"n\": 1}", get_all + get},
      {"functionary-v3.2", "all\nWait.>>>get\n{\"n\": 1}", "text[Wait.]" + get},
      {"gemma4", "<|channel>thought\nHm.\n<channel|>Yes.", "think[Hm.]text[Yes.]"},
      {"gemma4", "<|tool_call>call:get{n:1}<tool_call|><|tool_call>call:get_all{}<tool_call|>", compact_get + get_all},
      {"gemma4", "<|channel>thought\nHm.<|tool_call>call:write{text:<|\"|>a \"b\",}\n<<|\"|>}<tool_call|>",
       R"(think[Hm.]call[write]arguments[{"text":"a \"b\",}\n<"}])"},
      {"harmony", analysis + "<|channel|>final<|message|>Yes.", "think[Hm.]text[Yes.]"},
      {"harmony", analysis + R"(<|channel|>commentary to=functions.get <|constrain|>json<|message|>{"n": 1})",
       "think[Hm.]" + get},
      {"harmony", " to=functions.get_all<|channel|>commentary json<|message|>{}", get_all},
      {"harmony",
       "<|channel|>commentary<|message|>Wait.<|end|><|start|>assistant<|channel|>commentary "
       "to=functions.get_all<|message|>{}",
       "text[Wait.]" + get_all},
  };
}

// Near misses that are understood, and others that come out as text.
inline std::vector<SampleReply> odd_replies() {
  const std::string get = R"(call[get]arguments[{"n":1}])";
  std::vector<SampleReply> replies = {
      {"hermes", R"(<tool_call>{ "name":"get", "arguments":{"n":1} }</tool_call>)", get},
      {"hermes", R"(<tool_call>{"arguments": {"n":1}, "name": "get"}</tool_call>)", get},
      {"hermes", R"(<tool_call>{"name": "get_all"}</tool_call>)", "call[get_all]arguments[{}]"},
      {"hermes", "<tool_call>\n{\"name\": \"get\", \"arguments\": {\"n\":1}}\n", get},
      {"hermes", hermes_call("write", "{\"text\":\"a\nb\"}"), R"(call[write]arguments[{"text":"a\nb"}])"},
      {"hermes", "<tool_call>\n{\"name\": \"write\", \"arguments\": {\"text\":\"cut",
       R"(call[write]arguments[{"text":"cut])"},
      {"hermes", "<tool_call>" + hermes_call("get", R"({"n":1})"), "text[<tool_call>]" + get},
      {"hermes",
       "a\xFF\xE4\xB8"
       "b\xF0\x9F",
       "text[a\ufffd\ufffdb\ufffd]"},
      {"qwen3", "\n<think>I could use <tool_call> here.</think>No.", "think[I could use <tool_call> here.]text[No.]"},
      {"qwen3", "<think>A " + hermes_call("get", R"({"n":1})") + " B</think>C", "think[A]" + get + "think[  B]text[C]"},
      {"qwen3.5", "As <tool_call>\n<function=get>\n<parameter=n>\n…</think>No.",
       "think[As <tool_call>\n<function=get>\n<parameter=n>\n…]text[No.]"},
      {"qwen3.5", "\xC3</think><function=get><parameter=n>1</parameter></function></tool_call>", "think[\ufffd]" + get},
      {"qwen3.5", "</think>" + xml_call("write", "text", "\xFF\n</parameter>\nmore"),
       "call[write]arguments[{\"text\":\"\ufffd\\n</parameter>\\nmore\"}]"},
      {"qwen3.5", "Hm. </thi", "think[Hm. </thi]"},
      {"llama3", R"( {"type": "function", "name": "get", "parameters": {"n":1}})", get},
      {"llama3", R"x(<|python_tag|>write.call(text="a)", more=True))x",
       R"x(call[write]arguments[{"text":"a)", "more":true}])x"},
      {"gemma4", "<|tool_call>call:get{a b:[\"x\",None,-1e3],o:{<|\"|>k<|\"|>:true}}<tool_call|><|tool_response>more",
       R"(call[get]arguments[{"a b":["x",null,-1e3],"o":{"k":true}}])"},
      {"harmony", "<|channel|>commentary to=functions.other<|message|>{}", "text[{}]"},
      {"harmony", "<|channel|>commentary to=functions.get<|message|>no", "text[no]"},
      {"harmony", "<|channel|>final<|message|>Yes.<|return|>more", "text[Yes.]"},
  };
  for (const SampleReply& reply :
       std::vector<SampleReply>{{"hermes", "Use <tool_call> and </tool_call>. <think>No.</think>"},
                                {"hermes", hermes_call("other", "{}")},
                                {"hermes", hermes_call("get", "{oops")},
                                {"hermes", hermes_call("get", "[1]")},
                                {"hermes", R"(<tool_call>{"name": "get", "arguments": {"n": 01}}</tool_call>)"},
                                {"hermes", "<tool_call>\n{\"name\": \"ge"},
                                {"llama3", R"(Send {"name": "get", "parameters": {}})"},
                                {"functionary-v3.1", "<|python_tag|>print(1)"},
                                {"functionary-v3.2", "get\nlost"},
                                {"gemma4", "<|tool_call>call:get{oops}<tool_call|>"},
                                {"harmony", "No header."}}) {
    replies.push_back({reply.family, reply.text, "text[" + reply.text + "]"});
  }
  return replies;
}

}  // namespace outrider::test
