// Lets the Python tests reach the tokenizer and the chat template without a model's weights.
//
//   text_driver [GGUF_FILE | FOLDER VOCAB_SIZE]
//
// Each line of input is a JSON request, and gets one line of JSON in reply: the result, or {"error"}.
//   {"text", "add_special", "parse_special"}                            -> {"tokens", "text"}, the tokens decoded again
//   {"template", "messages", "tools", "add_generation_prompt", "extra"} -> {"text", "input_ranges"}
//   {"chat": a template, "messages", "tools", "extra", "reply"}         -> {"text", "syntax", "split"}, through Chat
#include <iostream>
#include <nlohmann/json.hpp>

#include "engine/formats/hf_tokenizer.h"
#include "engine/formats/model_file.h"
#include "engine/text/utf8.h"
#include "server/chat/chat.h"
#include "tests/server/chat/chat_rig.h"

namespace {

using namespace outrider;
using Json = nlohmann::ordered_json;

Json tokenize(const engine::Tokenizer& tokenizer, const Json& request) {
  const std::vector<TokenId> tokens = tokenizer.encode(
      request.at("text").get<std::string>(),
      {.add_special = request.value("add_special", false), .parse_special = request.value("parse_special", true)});
  return {{"tokens", tokens}, {"text", engine::replace_invalid_utf8(tokenizer.decode(tokens))}};
}

// Requests come in runs with one template, and reading it takes longer than using it.
template <typename Make>
const auto& made_from(const Json& source, Make make) {
  static Json last_source;
  static std::optional<decltype(make(""))> made;
  if (source != last_source) made = make(source.get<std::string>());
  last_source = source;
  return *made;
}

server::ChatMessage read_message(const Json& json) {
  server::ChatMessage message{
      .role = json.at("role"), .content = json.at("content"), .call_id = json.value("tool_call_id", "")};
  if (json.contains("reasoning_content")) message.reasoning = json["reasoning_content"];
  for (const Json& call : json.value("tool_calls", Json::array())) {
    message.calls.push_back({call.at("id"), call.at("function").at("name"), call.at("function").at("arguments")});
  }
  return message;
}

Json chat(Json& request) {
  const server::Chat& model =
      made_from(request["chat"], [](const std::string& source) { return test::chat_for(source); });
  server::ChatRequest chat_request{.tools = {request["tools"].begin(), request["tools"].end()}};
  for (const Json& message : request["messages"]) chat_request.messages.push_back(read_message(message));
  chat_request.template_variables = request["extra"];
  if (request.contains("add_generation_prompt")) chat_request.adds_generation_prompt = request["add_generation_prompt"];
  const server::PreparedChat prepared = model.prepare(chat_request);
  const std::string split = test::describe(test::parse(prepared, test::byte_tokens(request.value("reply", ""))));
  return {{"text", prepared.prompt.text}, {"syntax", model.syntax_name()}, {"split", split}};
}

Json render(Json& request) {
  const server::ChatTemplate& chat_template = made_from(
      request["template"], [](const std::string& source) { return server::ChatTemplate(source, "<s>", "</s>"); });
  const server::ChatPrompt prompt = chat_template.render_prompt(
      request["messages"], request["tools"], request.value("add_generation_prompt", false), request["extra"]);
  Json ranges = Json::array();
  for (const auto& [begin, end] : prompt.input_ranges) ranges.push_back({begin, end});
  return {{"text", prompt.text}, {"input_ranges", ranges}};
}

}  // namespace

int main(int argc, char** argv) try {
  std::optional<engine::Tokenizer> tokenizer;
  if (argc == 2) tokenizer.emplace(engine::open_model_file(argv[1])->metadata());
  if (argc == 3) {
    engine::Metadata metadata;
    engine::add_hf_tokenizer(argv[1], std::stoi(argv[2]), metadata);
    tokenizer.emplace(metadata);
  }
  for (std::string line; std::getline(std::cin, line);) {
    // Every member exists from the start, since adding one would move those already referred to.
    Json request = {{"messages", nullptr}, {"tools", nullptr}, {"extra", nullptr}};
    request.update(Json::parse(line));
    try {
      std::cout << (request.contains("template") ? render(request)
                    : request.contains("chat")   ? chat(request)
                                                 : tokenize(tokenizer.value(), request))
                << '\n';
    } catch (const server::TemplateError& error) {
      std::cout << Json{{"error", error.what()}} << '\n';
    } catch (const server::ChatError& error) {
      std::cout << Json{{"error", error.what()}} << '\n';
    }
  }
  return 0;
} catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return 1;
}
