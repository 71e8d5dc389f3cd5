// What the dialects make of replies that no small model can be made to write. tests/client/ has the rest.
#include <nlohmann/json.hpp>

#include "server/api/line_cutter.h"
#include "server/api/routes.h"
#include "tests/catch.h"
#include "tests/server/api/scripted_engine.h"

namespace outrider::server::api {
namespace {

using namespace std::chrono_literals;

constexpr const char* kThinkingTemplate =
    R"({{ tools | tojson if tools }} Call with <tool_call>{"name": ...}</tool_call>)"
    "{% for message in messages %}{{ message.content }}{% endfor %}<think>\n";
constexpr const char* kChat = "/v1/chat/completions";

// The fields of all three chat dialects. Each ignores the others'.
Json request_with(const char* fields = "{}") {
  Json body = Json::parse(R"({"messages": [{"role": "user", "content": "hi"}], "input": "hi"})");
  body.update(Json::parse(fields));
  return body;
}

Json chat_with_tool() { return request_with(R"({"tools": [{"type": "function", "function": {"name": "f"}}]})"); }

std::string call_with(const std::string& arguments) {
  return "<tool_call>\n{\"name\": \"f\", \"arguments\": " + arguments + "}\n</tool_call>";
}

struct Scripted {
  explicit Scripted(std::string script, const char* chat_template = kThinkingTemplate) : engine(chat_template) {
    engine.script = std::move(script);
  }

  [[nodiscard]] http::Reply post(std::string_view path, const Json& body) const {
    const Route& route = *std::ranges::find(dialect_routes(), path, &Route::path);
    return serve_route(route, service, {.method = "POST", .body = body.dump()}, [] {});
  }

  [[nodiscard]] Json whole(std::string_view path, const Json& body) const {
    const auto reply = std::get<std::unique_ptr<http::DeferredResponse>>(post(path, body));
    while (true) {
      if (const std::optional<http::Response> response = reply->poll()) return Json::parse(response->body);
    }
  }

  [[nodiscard]] Json stream(std::string_view path, Json body) const {
    body["stream"] = true;
    const auto reply = std::get<std::unique_ptr<http::EventStream>>(post(path, body));
    std::string text;
    for (bool has_ended = false; !has_ended;) has_ended = reply->poll(text);
    Json events = Json::array();
    for (size_t start = 0; (start = text.find("data: {", start)) != std::string::npos;) {
      start += std::string_view("data: ").size();
      events.push_back(Json::parse(text.substr(start, text.find('\n', start) - start)));
    }
    return events;
  }

  [[nodiscard]] Json chat_choice(const Json& body) const { return whole(kChat, body)["choices"][0]; }

  [[nodiscard]] std::string last_prompt() const {
    std::vector<TokenId> tokens = engine.last_request.prompt;
    std::erase(tokens, ScriptedEngine::kBos);
    return engine.tokenizer().decode(tokens);
  }

  mutable ScriptedEngine engine;
  Service service{engine, {}, {}};
};

// The strings at a JSON pointer, in the elements that have one.
std::string gather(const Json& array, const char* pointer, const char* separator = "") {
  const Json::json_pointer path(pointer);
  std::string text;
  for (const Json& element : array) {
    if (element.contains(path)) text += (text.empty() ? "" : separator) + element[path].get<std::string>();
  }
  return text;
}

TEST_CASE("the split of a reply is the same however its tokens are grouped into steps") {
  Scripted served("Hm é</think>\n\nSure 🙂" + call_with(R"({"a": 1})") + "\n" + call_with("{}"));
  served.engine.tokens_per_step = GENERATE(1, 2, 7, 1000);
  const Json events = served.stream(kChat, chat_with_tool());
  CHECK(gather(events, "/choices/0/delta/reasoning_content") == "Hm é");
  CHECK(gather(events, "/choices/0/delta/content") == "Sure 🙂");
  CHECK(gather(events, "/choices/0/delta/tool_calls/0/function/name", " ") == "f f");
  CHECK(gather(events, "/choices/0/delta/tool_calls/0/function/arguments") == R"({"a": 1}{})");
  CHECK(events.back()["choices"][0]["finish_reason"] == "tool_calls");

  const Json message =
      served.whole("/v1/messages", request_with(R"({"tools": [{"name": "f"}], "thinking": {"type": "adaptive"}})"));
  CHECK(gather(message["content"], "/type", " ") == "thinking text tool_use tool_use");
  CHECK(message["content"][2]["input"].dump() == R"({"a":1})");
  const Json response =
      served.whole("/v1/responses", request_with(R"({"tools": [{"type": "function", "name": "f"}]})"));
  CHECK(gather(response["output"], "/type", " ") == "reasoning message function_call function_call");
}

TEST_CASE("a call before the reasoning has closed counts, and a mention of its tag does not") {
  const Json called = Scripted("So" + call_with("{}")).chat_choice(chat_with_tool());
  CHECK(called["finish_reason"] == "tool_calls");
  CHECK(called["message"]["reasoning_content"] == "So");
  CHECK(called["message"]["content"].is_null());

  const Json mentioned = Scripted("Use <tool_call> here?</think>No").chat_choice(chat_with_tool());
  CHECK(mentioned["finish_reason"] == "stop");
  CHECK(mentioned["message"]["reasoning_content"] == "Use <tool_call> here?");
  CHECK(mentioned["message"]["content"] == "No");
}

TEST_CASE("output that cannot be parsed is text") {
  const Json choice = Scripted("</think><tool_call>\n{oops\xFF</tool_call>").chat_choice(chat_with_tool());
  CHECK(choice["message"]["content"] == "<tool_call>\n{oops\uFFFD</tool_call>");
  CHECK(choice["finish_reason"] == "stop");
}

TEST_CASE("a stop string ends the answer and not the reasoning, and later tokens do not count") {
  const std::string used = "a STOP b</think>c STOP";
  Scripted served(used + std::string(50, 'd'));
  served.engine.tokens_per_step = GENERATE(1, 5, 1000);
  const Json reply = served.whole(kChat, request_with(R"({"stop": " STOP"})"));
  CHECK(reply["choices"][0]["message"].dump() ==
        R"({"role":"assistant","content":"c","reasoning_content":"a STOP b"})");
  CHECK(reply["usage"]["completion_tokens"] == used.size());
  CHECK(reply["timings"]["predicted_n"] == used.size());
  CHECK(served.engine.num_stops == 1);
}

TEST_CASE("a custom tool gets its input as plain text") {
  const Scripted served("</think>" + call_with(R"({"input": "line\n\"two\""})"));
  const Json events = served.stream("/v1/responses", request_with(R"({"tools": [{"type": "custom", "name": "f"}]})"));
  CHECK(gather(events, "/delta") == "line\n\"two\"");
  CHECK(events.back()["response"]["output"][0]["input"] == "line\n\"two\"");
}

TEST_CASE("a request that does not fit the queue leaves nothing in it") {
  Scripted served("a");
  served.engine.max_open = 3;
  const auto refusal =
      std::get<http::Response>(served.post("/v1/completions", Json::parse(R"({"prompt": ["a", "b"], "n": 2})")));
  CHECK(refusal.status == 503);
  CHECK(refusal.headers.at(0) == std::pair<std::string, std::string>("Retry-After", "7"));
  CHECK(served.engine.num_open == 0);

  served.engine.max_open = 0;
  const auto overloaded = std::get<http::Response>(served.post("/v1/messages", request_with()));
  CHECK(Json::parse(overloaded.body)["error"]["type"] == "overloaded_error");
}

TEST_CASE("a device failure is worded in each dialect's way") {
  Scripted served("a");
  served.engine.ending = engine::FinishReason::kError;
  const std::string error = R"({"type":"error","error":{"type":"api_error","message":"device lost"}})";
  CHECK(served.whole("/v1/messages", request_with()).dump() == error);
  CHECK(served.stream("/v1/messages", request_with()).back().dump() == error);

  const Json events = served.stream("/v1/responses", request_with());
  CHECK_THAT(gather(events, "/type", " "), ContainsSubstring(" error response.failed"));
  CHECK(gather(events, "/error/message") == "device lost");
  CHECK(events.back()["response"]["status"] == "failed");
}

TEST_CASE("an echoed prompt has neither the BOS nor the space that tokenizing adds") {
  const Json body = Json::parse(R"({"prompt": [256, 258, 195, 169, 258], "echo": true, "logprobs": 0})");
  const Json choice = Scripted("x").whole("/v1/completions", body)["choices"][0];
  CHECK(choice["text"] == "aé ax");
  CHECK(choice["logprobs"]["text_offset"].dump() == "[0,0,1,2,2,4,5]");
}

TEST_CASE("a completion ends at a line that is indented too little, or at the first to end too late") {
  const std::chrono::steady_clock::time_point start;
  LineCutter by_indent({.min_indent = 2});
  CHECK(by_indent.pass("a\n  b\n\t c\n ", start) == "a\n  b\n\t c\n ");
  CHECK_FALSE(by_indent.has_cut());
  CHECK(by_indent.pass("d\n  e", start).empty());
  CHECK(by_indent.has_cut());

  LineCutter by_time({.max_time = 100ms});
  CHECK(by_time.pass("a\nb", start) == "a\nb");
  CHECK(by_time.pass("c", start + 101ms) == "c");
  CHECK(by_time.pass("d\ne", start + 102ms) == "d\n");
  CHECK(by_time.has_cut());
}

TEST_CASE("tools that are too much to compile are refused only if they are strict") {
  const Scripted served("a", R"({"name": "probed_tool", "parameters": <|start_header_id|>)");
  Json body = chat_with_tool();
  body["tools"][0]["function"]["parameters"] = {{"description", std::string(size_t{1} << 20U, 'a')}};
  CHECK(served.whole(kChat, body).contains("choices"));
  CHECK(served.engine.last_request.constraint != nullptr);
  body["tools"][0]["function"]["strict"] = true;
  CHECK(std::get<http::Response>(served.post(kChat, body)).status == 400);

  body = chat_with_tool();
  for (int i = 0; i < 100; ++i)
    body["tools"].push_back({{"function", {{"name", std::to_string(i) + std::string(250, 'a')}}}});
  CHECK(served.whole(kChat, body).contains("choices"));
  CHECK(served.engine.last_request.constraint == nullptr);
}

TEST_CASE("an image in a tool's result is left out with a word, in every dialect") {
  const auto [path, fields] = GENERATE(table<const char*, const char*>(
      {{kChat,
        R"({"messages": [{"role": "tool", "content": [{"type": "text", "text": "A"}, {"type": "image_url"}]}]})"},
       {"/v1/messages", R"({"messages": [{"role": "user", "content": [{"type": "tool_result", "tool_use_id": "1",
           "content": [{"type": "text", "text": "A"}, {"type": "image"}]}]}]})"},
       {"/v1/responses", R"({"input": [{"type": "function_call_output", "call_id": "1",
           "output": [{"type": "input_text", "text": "A"}, {"type": "input_image"}]}]})"}}));
  const Scripted served("a");
  std::ignore = served.whole(path, request_with(fields));
  CHECK_THAT(served.last_prompt(), ContainsSubstring("A\n[image omitted: this model reads text only]"));
}

TEST_CASE("Anthropic's dialect thinks only if it is asked to") {
  const auto [fields, thinks] =
      GENERATE(table<const char*, std::string>({{"{}", "False"},
                                                {R"({"thinking": {"type": "adaptive"}})", "unset"},
                                                {R"({"output_config": {"effort": "low"}})", "True"}}));
  const Scripted served("a", "{{ enable_thinking | default('unset') }}");
  std::ignore = served.whole("/v1/messages", request_with(fields));
  CHECK(served.last_prompt() == thinks);
}

}  // namespace
}  // namespace outrider::server::api
