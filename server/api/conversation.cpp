#include "server/api/conversation.h"

#include <algorithm>
#include <unordered_set>
#include <utility>

#include "server/api/prompts.h"

namespace outrider::server::api {
namespace {

std::optional<bool> read_switch(const Field& field) { return field ? std::optional(field.boolean()) : std::nullopt; }

const std::string& name_of_tool(const Json& tool) {
  return tool.at("function").at("name").get_ref<const std::string&>();
}

[[noreturn]] void refuse_undeclared(const Field& choice, const std::string& name) {
  choice.refuse("names the function " + quote(name) + ", which is not among the tools");
}

// Empty where it could be either.
std::string field_behind_rules(const Conversation& conversation) {
  if (conversation.chat.tools.empty()) return conversation.format_field;
  return conversation.format_field.empty() ? "tools" : "";
}

// Tools that are too much to compile are enforced less, and `prepared` is replaced to match.
std::shared_ptr<const engine::ConstraintSource> compile_or_loosen(const Service& service, Conversation& conversation,
                                                                  PreparedChat& prepared) {
  if (!conversation.chat.tools.empty()) {
    for (const Enforcement looser : {Enforcement::kNames, Enforcement::kNothing}) {
      try {
        return service.grammars->compile(prepared.rules);
      } catch (const engine::GrammarError&) {
        conversation.chat.enforcement = looser;
        prepared = prepare_chat(service, conversation.chat);
      }
    }
  }
  return compile_rules(service, prepared.rules, field_behind_rules(conversation));
}

}  // namespace

Conversation begin_conversation(const Field& body, const Field& format) {
  ChatRequest chat;
  if (const Field variables = body["chat_template_kwargs"]) chat.template_variables = variables.object();
  chat.reasoning_effort = body["reasoning_effort"].string_or("");
  const Field budget = body.any_of({"reasoning_budget_tokens", "thinking_budget_tokens"});
  if (const int num_tokens = budget.integer_or(-1, -1); num_tokens >= 0) chat.reasoning_budget_tokens = num_tokens;
  if (const Field style = body["reasoning_format"]) chat.extracts_reasoning = style.string() != "none";
  chat.allows_parallel_calls = body["parallel_tool_calls"].boolean_or(true);
  chat.continues_last_message = read_switch(body["continue_final_message"]);
  chat.adds_generation_prompt = read_switch(body["add_generation_prompt"]);
  if (chat.continues_last_message.value_or(false) && chat.adds_generation_prompt.value_or(false)) {
    body["continue_final_message"].refuse("contradicts 'add_generation_prompt'");
  }
  AnswerFormat answer = read_answer_format(body, format);
  chat.answer_format = std::move(answer.pattern);
  return {std::move(chat), std::move(answer.field)};
}

std::string read_text(const Field& content, std::string (*read_part)(const Field&)) {
  if (!content || content.is_string()) return content.string_or("");
  if (!content.json().is_array()) content.refuse("must be a string or an array of parts");
  std::string text;
  for (size_t i = 0; i < content.array_size(); ++i) {
    if (i > 0) text += '\n';
    text += read_part(content.at(i));
  }
  return text;
}

std::string describe_omitted(std::string_view part_type) {
  const bool is_image = part_type.find("image") != std::string_view::npos;
  return std::string(is_image ? "[image" : "[attachment") + " omitted: this model reads text only]";
}

void append_line(std::string& text, std::string_view more) {
  if (!text.empty() && !more.empty()) text += '\n';
  text += more;
}

std::string read_arguments(const Field& field) {
  return field.is_object() ? to_text(field.json()) : field.string_or("{}");
}

Json make_tool(const std::string& name, const Field& declaration, const Field& parameters) {
  Json function = {{"name", name}};
  if (const Field description = declaration["description"]) function["description"] = description.string();
  if (parameters) function["parameters"] = parameters.object();
  if (declaration["strict"].boolean_or(false)) function["strict"] = true;
  return {{"type", "function"}, {"function", std::move(function)}};
}

const std::string& read_tool_name(const Field& field) {
  if (field.string().empty()) field.refuse("must not be empty");
  return field.string();
}

void choose_tools_by_mode(ChatRequest& chat, const Field& choice, const std::string& mode) {
  if (mode == "required" || mode == "any") {
    if (chat.tools.empty()) choice.refuse("asks for a call, but there are no tools");
    chat.tool_choice = ToolChoice::kRequired;
  } else if (mode == "none") {
    chat.tool_choice = ToolChoice::kNone;
  } else if (mode != "auto") {
    choice.refuse("must be auto, none, required or a function, and not " + quote(mode));
  }
}

void choose_tool_by_name(ChatRequest& chat, const Field& choice, const std::string& name) {
  if (std::ranges::find(chat.tools, name, name_of_tool) == chat.tools.end()) refuse_undeclared(choice, name);
  chat.tool_choice = ToolChoice::kNamed;
  chat.named_tool = name;
}

void keep_only_tools(ChatRequest& chat, const Field& choice, const std::vector<std::string>& names) {
  std::unordered_set<std::string_view> unseen(names.begin(), names.end());
  std::erase_if(chat.tools, [&unseen](const Json& tool) { return unseen.erase(name_of_tool(tool)) == 0; });
  for (const std::string& name : names) {
    if (unseen.contains(name)) refuse_undeclared(choice, name);
  }
}

PreparedChat prepare_chat(const Service& service, const ChatRequest& chat) {
  try {
    return service.chat->prepare(chat);
  } catch (const UnreadableTemplate& error) {
    throw ApiError(501, error.what());
  } catch (const ChatError& error) {
    throw ApiError(400, error.what());
  }
}

std::string render_conversation(const Service& service, const Conversation& conversation) {
  return prepare_chat(service, conversation.chat).prompt.text;
}

size_t count_prompt_tokens(const Service& service, const Conversation& conversation) {
  return encode_prompt(service.tokenizer, prepare_chat(service, conversation.chat).prompt).size();
}

http::Reply start_chat(const Call& call, Conversation conversation, CompletionRequest request,
                       std::unique_ptr<ReplyFormat> format) {
  const Service& service = call.service;
  // The parser looks for them, since only it knows the answer from the reasoning.
  conversation.chat.stop_strings = std::exchange(request.options.stop_strings, {});
  PreparedChat prepared = prepare_chat(service, conversation.chat);
  check_text_may_fit(service, prepared.prompt.text.size());
  request.prompts = {encode_prompt(service.tokenizer, prepared.prompt)};
  request.options.constraint = compile_or_loosen(service, conversation, prepared);
  request.options.end_tokens = std::move(prepared.rules.end_tokens);
  request.make_parser = std::move(prepared.make_parser);
  return start_completion(call, std::move(request), std::move(format));
}

}  // namespace outrider::server::api
