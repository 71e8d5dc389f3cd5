// Lets the Python tests reach the tokenizer and the chat template without a model's weights.
//
//   text_driver [GGUF_FILE | FOLDER VOCAB_SIZE]
//
// Each line of input is a JSON request, and gets one line of JSON in reply: the result, or {"error"}.
//   {"text", "add_special", "parse_special"}                            -> {"tokens", "text"}, the tokens decoded again
//   {"template", "messages", "tools", "add_generation_prompt", "extra"} -> {"text", "input_ranges"}
#include <iostream>
#include <nlohmann/json.hpp>

#include "engine/formats/hf_tokenizer.h"
#include "engine/formats/model_file.h"
#include "engine/text/utf8.h"
#include "server/chat/chat_template.h"

namespace {

using namespace outrider;
using Json = nlohmann::ordered_json;

Json tokenize(const engine::Tokenizer& tokenizer, const Json& request) {
  const std::vector<TokenId> tokens = tokenizer.encode(
      request.at("text").get<std::string>(),
      {.add_special = request.value("add_special", false), .parse_special = request.value("parse_special", true)});
  return {{"tokens", tokens}, {"text", engine::replace_invalid_utf8(tokenizer.decode(tokens))}};
}

Json render(Json& request) {
  const server::ChatTemplate chat_template(request.at("template").get<std::string>(), "<s>", "</s>");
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
      std::cout << (request.contains("template") ? render(request) : tokenize(tokenizer.value(), request)) << '\n';
    } catch (const server::TemplateError& error) {
      std::cout << Json{{"error", error.what()}} << '\n';
    }
  }
  return 0;
} catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return 1;
}
