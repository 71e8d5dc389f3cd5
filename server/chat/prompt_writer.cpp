#include "server/chat/prompt_writer.h"

#include <algorithm>
#include <exception>
#include <nlohmann/json.hpp>

#include "server/chat/form.h"
#include "server/chat/json_scanner.h"

namespace outrider::server::chat {
namespace {

using Json = nlohmann::ordered_json;

// Past these, arguments are passed on as text. The JSON library searches an ordered object for each key that it adds.
constexpr size_t kMaxArgumentDepth = 128;
constexpr size_t kMaxArgumentMembers = 1024;

// Null if the text is not a JSON object.
Json parse_object(const std::string& text) {
  JsonScanner scanner;
  if (!scanner.push(text) || scanner.max_depth() > kMaxArgumentDepth || scanner.max_members() > kMaxArgumentMembers) {
    return nullptr;
  }
  Json value = Json::parse(text, nullptr, /*allow_exceptions=*/false);
  return value.is_object() ? std::move(value) : Json();
}

// Templates take for granted what the API leaves optional.
Json completed_tools(Json tools) {
  if (tools.is_null()) return Json::array();
  const auto complete = [](Json& object, const char* key, Json fallback) {
    if (object[key].type() != fallback.type()) object[key] = std::move(fallback);
  };
  for (Json& tool : tools) {
    complete(tool, "type", "function");
    Json& function = tool["function"];
    complete(function, "description", "");
    complete(function, "parameters", {{"type", "object"}});
    complete(function["parameters"], "properties", Json::object());
    complete(function["parameters"], "required", Json::array());
    for (Json& property : function["parameters"]["properties"]) {
      if (!property.is_object()) property = Json::object();
      complete(property, "description", "");
      // Some add an enumeration's default to a text without converting it.
      if (property.contains("default") && !property["default"].is_string() &&
          (property.contains("enum") || property.contains("oneOf"))) {
        property["default"] = property["default"].dump(-1, ' ', false, Json::error_handler_t::replace);
      }
    }
  }
  return tools;
}

bool shows(const std::string& rendered, std::string_view part) { return rendered.find(part) != std::string::npos; }

ChatMessage probe_message(const std::string& role, const char* content = "text") {
  ChatMessage message{.role = role, .content = content};
  if (role == "assistant") message.reasoning = "";  // some templates insist on the field
  return message;
}

History probe_calls(int num_calls, const char* arguments = R"({"probed_key": "probed_value"})") {
  History history = {probe_message("user"), probe_message("assistant", "")};
  for (int i = 0; i < num_calls; ++i) {
    const std::string id = "call0000" + std::to_string(i);
    const std::string name = i == 0 ? std::string(kProbeTool) : "second_tool";
    history[1].calls.push_back({id, name, arguments});
    history.push_back({.role = "tool", .content = "probed_result", .name = "tool", .call_id = id});
  }
  return history;
}

}  // namespace

PromptWriter::PromptWriter(ChatTemplate chat_template, const engine::Tokenizer& tokenizer)
    : template_(std::move(chat_template)) {
  // One that wants variables which only a request can give is taken to show everything.
  if (!probe({probe_message("user")}, /*has_tools=*/false).empty()) {
    shows_tools_ = shows(probe({probe_message("user")}, /*has_tools=*/true), "declared_tool");
    learn_calls();
    learn_roles();
  }
  syntax_ = recognise_syntax(source(), probe(probe_calls(1), /*has_tools=*/true));
  learn_tags(tokenizer);
}

std::string PromptWriter::probe(const History& history, bool has_tools) const {
  static const Json tools = Json::parse(R"([{"type": "function", "function": {"name": "declared_tool",
      "description": "text", "parameters": {"type": "object", "required": ["key"],
      "properties": {"key": {"type": "string", "description": "text"}}}}}])");
  try {
    return template_.render(to_json(history), has_tools ? tools : Json(), /*add_generation_prompt=*/true, {});
  } catch (const TemplateError&) {
    return has_tools ? std::string() : probe(history, /*has_tools=*/true);
  }
}

void PromptWriter::learn_calls() {
  const auto render = [&](const History& history) { return probe(history, /*has_tools=*/true); };
  const auto shows_arguments = [&](bool as_object, bool beside_null) {
    takes_object_arguments_ = as_object;
    wants_null_beside_calls_ = beside_null;
    const std::string rendered = render(probe_calls(1));
    return shows(rendered, "probed_value") && !shows(rendered, "{'probed_key'");  // Python's spelling is not JSON
  };
  shows_calls_ = shows_arguments(true, false) || shows_arguments(false, false) || shows_arguments(true, true) ||
                 shows_arguments(false, true);
  if (!shows_calls_) {
    takes_object_arguments_ = true;
    wants_null_beside_calls_ = false;
  }
  const std::string one_call = render(probe_calls(1));
  shows_results_ = shows(one_call, "probed_result");
  if (!shows_calls_) return;
  shows_parallel_calls_ = shows(render(probe_calls(2)), "second_tool");
  takes_string_arguments_ = shows(render(probe_calls(1, "probed_value")), "probed_value");

  History with_reasoning = probe_calls(1);
  with_reasoning[1].reasoning = "probed_thought";
  for (const char* key : {"", "thinking", "reasoning", "thought"}) {
    reasoning_key_ = key;
    if (shows(render(with_reasoning), "probed_thought")) return;
  }
  reasoning_key_.clear();
}

void PromptWriter::learn_roles() {
  const ChatMessage user = probe_message("user");
  const ChatMessage system = probe_message("system", "probed_system");
  shows_system_ = shows(probe({system, user}, /*has_tools=*/false), system.content);
  shows_lone_results_ =
      shows(probe({user, probe_message("tool", "probed_result")}, /*has_tools=*/true), "probed_result");
  const std::string later = probe(
      {system, user, probe_message("assistant"), probe_message("system", "probed_later"), user}, /*has_tools=*/false);
  shows_later_system_ = shows(later, system.content) && shows(later, "probed_later");
}

void PromptWriter::learn_tags(const engine::Tokenizer& tokenizer) {
  constexpr std::string_view kHistoryTags = "<tool_call></tool_call><tool_response></tool_response>";
  for (TokenId token = 0; token < tokenizer.vocab_size(); ++token) {
    const std::string_view piece = tokenizer.piece(token);
    if (piece.empty() || (piece[0] != '<' && piece[0] != '[') || tokenizer.is_control(token)) continue;
    if (!shows(source(), piece) && !syntax_.uses(piece) && kHistoryTags.find(piece) == std::string_view::npos) continue;
    const engine::ByteRange whole[] = {{0, piece.size()}};
    if (tokenizer.encode(piece) != tokenizer.encode(piece, {.literal_ranges = whole})) tags_.emplace_back(piece);
  }
}

void PromptWriter::suit(History& history) const {
  if (syntax_.family->layout == Layout::kChannels) suit_channels(history);
  if (!shows_parallel_calls_) separate_calls(history);
  if (!shows_results_ && !shows_calls_) write_calls_as_text(history);
  if (!shows_results_) write_results_as_text(history);
  if (!shows_lone_results_) write_lone_results_as_text(history);
  if (!shows_later_system_) keep_one_system_message(history);
  if (!shows_system_) fold_system_message(history);
}

Json PromptWriter::arguments_json(const std::string& arguments) const {
  const bool is_empty = std::ranges::all_of(arguments, is_space);
  if (!takes_object_arguments_) return is_empty ? "{}" : arguments;
  if (is_empty) return Json::object();
  if (Json object = parse_object(arguments); object.is_object()) return object;
  return takes_string_arguments_ ? Json(arguments) : Json{{"arguments", arguments}};
}

Json PromptWriter::to_json(const History& history) const {
  Json messages = Json::array();
  for (const ChatMessage& message : history) {
    Json json = {{"role", message.role}, {"content", message.content}};
    if (wants_null_beside_calls_ && !message.calls.empty() && message.content.empty()) json["content"] = nullptr;
    if (!message.name.empty()) json["name"] = message.name;
    if (!message.call_id.empty()) json["tool_call_id"] = message.call_id;
    if (message.reasoning) json["reasoning_content"] = *message.reasoning;
    if (message.reasoning && !reasoning_key_.empty()) json[reasoning_key_] = *message.reasoning;
    for (const ToolCall& call : message.calls) {
      Json entry = {{"type", "function"},
                    {"function", {{"name", call.name}, {"arguments", arguments_json(call.arguments)}}}};
      if (!call.id.empty()) entry["id"] = call.id;
      json["tool_calls"].push_back(std::move(entry));
    }
    messages.push_back(std::move(json));
  }
  return messages;
}

ChatPrompt PromptWriter::write(History history, const Json& tools, bool adds_generation_prompt,
                               const Json& variables) const {
  mark_quoted_text(history);
  ChatPrompt prompt = render_fitted(std::move(history), tools, adds_generation_prompt, variables);
  // gemma 4's template expects the model's turn to be open after a result, but closes one that has text beside its
  // calls.
  if (adds_generation_prompt && syntax_.family->name == "gemma4" && prompt.text.ends_with("<turn|>\n")) {
    const std::string fresh = render_fitted({probe_message("user")}, tools, adds_generation_prompt, variables).text;
    prompt.text += fresh.substr(std::min(fresh.rfind("<|turn>model"), fresh.size()));
  }
  return prompt;
}

ChatPrompt PromptWriter::render_fitted(History history, const Json& tools, bool adds_generation_prompt,
                                       const Json& variables) const {
  std::exception_ptr first_error;
  std::optional<ChatPrompt> prompt;
  const auto renders = [&](const Json& shown_tools) {
    TagPolicy policy{.tags = tags_};
    for (const ChatMessage& message : history) policy.quoted_ranges.push_back(message.quoted_ranges);
    try {
      prompt = template_.render_prompt(to_json(history), shown_tools, adds_generation_prompt, variables, policy);
    } catch (const TemplateLimitError&) {
      throw;
    } catch (const TemplateError&) {
      if (!first_error) first_error = std::current_exception();
    }
    return prompt.has_value();
  };
  suit(history);
  if (renders(tools)) return *std::move(prompt);

  // A fault of the messages must not change how the tools are shown, or the cached start of the prompt is lost.
  const Json completed = completed_tools(tools);
  const auto renders_somehow = [&] { return renders(tools) || renders(completed); };
  if (renders(completed)) return *std::move(prompt);
  write_lone_results_as_text(history);
  complete_messages(history);
  if (renders_somehow()) return *std::move(prompt);
  keep_one_system_message(history);
  alternate_roles(history);
  if (!shows_parallel_calls_) separate_calls(history);
  if (renders_somehow()) return *std::move(prompt);
  write_calls_as_text(history);
  write_results_as_text(history);
  alternate_roles(history);
  if (renders_somehow()) return *std::move(prompt);
  std::rethrow_exception(first_error);
}

}  // namespace outrider::server::chat
