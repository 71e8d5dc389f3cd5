#include "server/chat/chat.h"

#include <algorithm>

#include "server/chat/form.h"
#include "server/chat/prompt_writer.h"
#include "server/chat/reasoning.h"
#include "server/chat/reply_rules.h"
#include "server/chat/reply_splitter.h"
#include "server/chat/tools.h"

namespace outrider::server {

// A template, or why it cannot be read.
struct LoadedTemplate {
  std::string source;
  std::optional<chat::PromptWriter> writer;
  std::string fault;
  std::vector<TokenId> end_tokens;
};

namespace {

using chat::Calling;
using chat::History;
using chat::Place;
using chat::ReplyPlan;
using Json = nlohmann::ordered_json;

// Put after the last message's text, to find in the rendered prompt where the model should go on.
constexpr std::string_view kContinuationMark = "OUTRIDER_CONTINUES_HERE";

// A model's matrices may have more rows than its tokenizer has tokens.
std::string spelling_of(const engine::Tokenizer& tokenizer, std::optional<TokenId> token) {
  return token && *token < tokenizer.vocab_size() ? std::string(tokenizer.piece(*token)) : std::string();
}

// Files name end tokens that only close a part of the reply, and leave out those that hand over to a tool.
std::vector<TokenId> find_end_tokens(const engine::Tokenizer& tokenizer, const chat::Syntax& syntax) {
  std::vector<TokenId> tokens = tokenizer.end_tokens();
  std::erase_if(tokens, [&](TokenId token) {
    return !syntax.reasoning.closing.empty() && tokenizer.piece(token) == syntax.reasoning.closing;
  });
  for (TokenId token = 0; token < tokenizer.vocab_size() && !syntax.family->end_words.empty(); ++token) {
    const bool ends = std::ranges::count(syntax.family->end_words, tokenizer.piece(token)) > 0;
    if (ends && std::ranges::count(tokens, token) == 0) tokens.push_back(token);
  }
  return tokens;
}

LoadedTemplate load_template(const std::string& source, const engine::Tokenizer& tokenizer) {
  LoadedTemplate loaded{.source = source};
  try {
    loaded.writer.emplace(
        ChatTemplate(source, spelling_of(tokenizer, tokenizer.bos()), spelling_of(tokenizer, tokenizer.eos())),
        tokenizer);
    loaded.source = loaded.writer->source();
    loaded.end_tokens = find_end_tokens(tokenizer, loaded.writer->syntax());
  } catch (const TemplateError& error) {
    loaded.fault = std::string("The model's chat template cannot be read: ") + error.what();
  }
  return loaded;
}

void plan_calls(const ChatRequest& request, ReplyPlan& plan) {
  plan.tools = chat::read_tools(request.tools);
  plan.allows_parallel_calls = request.allows_parallel_calls && request.tool_choice != ToolChoice::kNamed;
  if (request.tool_choice == ToolChoice::kNamed) {
    std::erase_if(plan.tools, [&](const chat::Tool& tool) { return tool.name != request.named_tool; });
    if (plan.tools.empty()) {
      throw ChatError("'tool_choice' names '" + request.named_tool.substr(0, chat::kMaxToolNameBytes) +
                      "', which is not among the tools");
    }
  }
  if (request.tool_choice == ToolChoice::kNamed || request.tool_choice == ToolChoice::kRequired) {
    if (plan.tools.empty()) throw ChatError("'tool_choice' requires a call, but there are no tools");
    plan.calling = Calling::kForced;
    if (!plan.syntax.has_calls()) plan.syntax = chat::with_generic_calls(plan.syntax);
  } else if (!plan.tools.empty() && plan.syntax.has_calls()) {
    plan.calling = request.tool_choice == ToolChoice::kNone ? Calling::kForbidden : Calling::kAllowed;
  }
}

// False if sampling is to leave calls alone.
bool loosen_calls(const ChatRequest& request, ReplyPlan& plan) {
  if (request.enforcement == Enforcement::kSchemas) return true;
  for (chat::Tool& tool : plan.tools) {
    if (!tool.is_strict) tool.schema = R"({"type":"object","additionalProperties":true})";
  }
  const bool has_promise = plan.calling == Calling::kForced || request.answer_format ||
                           (plan.may_call() && std::ranges::any_of(plan.tools, &chat::Tool::is_strict));
  if (request.enforcement == Enforcement::kNames || has_promise) return true;
  for (chat::Marker& marker : plan.syntax.markers) marker.is_enforced = false;
  return false;
}

// For a model that is made to call, though its template has no place for tools.
void describe_tools(History& history, const Json& tools) {
  std::string text = "Answer by calling one of these tools:";
  for (const Json& tool : tools) text += '\n' + tool["function"].dump(-1, ' ', false, Json::error_handler_t::replace);
  if (history[0].role == "system") {
    history[0].content += "\n\n" + text;
  } else {
    history.insert(history.begin(), {.role = "system", .content = text});
  }
}

void cut_at_continuation_mark(ChatPrompt& prompt) {
  const size_t end = prompt.text.rfind(kContinuationMark);
  if (end == std::string::npos) throw ChatError("The model's chat template cannot continue the last message");
  prompt.text.resize(end);
  std::erase_if(prompt.input_ranges, [end](const engine::ByteRange& range) { return range.begin >= end; });
  if (!prompt.input_ranges.empty()) prompt.input_ranges.back().end = std::min(prompt.input_ranges.back().end, end);
}

// Where the template's own last words leave the model.
Place place_after(const ChatPrompt& prompt, const chat::Syntax& syntax) {
  if (syntax.reasoning.opening.empty()) return Place::kStart;
  std::string_view tail = prompt.text;
  if (!prompt.input_ranges.empty()) tail.remove_prefix(prompt.input_ranges.back().end);
  while (!tail.empty() && chat::is_space(tail.back())) tail.remove_suffix(1);
  if (tail.ends_with(syntax.reasoning.opening)) return Place::kReasoning;
  const bool has_channels = syntax.family->layout == chat::Layout::kChannels;
  return !has_channels && tail.ends_with(syntax.reasoning.closing) ? Place::kAnswer : Place::kStart;
}

Place place_after_prefill(const ChatPrompt& prompt, std::string_view content, const chat::Syntax& syntax) {
  const chat::Layout layout = syntax.family->layout;
  if (layout == chat::Layout::kChannels || layout == chat::Layout::kRecipients) return Place::kAnswer;
  if (content.empty()) return place_after(prompt, syntax);
  const auto& [opening, closing] = syntax.reasoning;
  const bool is_open = !opening.empty() &&
                       chat::match_form("^" + std::string(opening), content).status == chat::FormMatch::Status::kFull;
  return is_open && content.find(closing) == std::string_view::npos ? Place::kReasoning : Place::kAnswer;
}

// Templates close the reasoning of every message, so it is added to a new turn by hand.
void continue_reasoning(ChatPrompt& prompt, const std::string& reasoning, const chat::Syntax& syntax) {
  if (place_after(prompt, syntax) != Place::kReasoning) {
    prompt.text += syntax.reasoning.opening;
    if (syntax.family->layout != chat::Layout::kChannels) prompt.text += '\n';
  }
  prompt.input_ranges.push_back({prompt.text.size(), prompt.text.size() + reasoning.size()});
  prompt.text += reasoning;
}

}  // namespace

struct Chat::Impl {
  // As in llama-server, a last message from the assistant is continued unless the request says otherwise.
  [[nodiscard]] bool continues_last_message(const ChatRequest& request) const {
    const ChatMessage& last = request.messages.back();
    const bool is_open = last.role == "assistant" && last.calls.empty() && !request.adds_generation_prompt;
    const bool continues = request.continues_last_message.value_or(is_open && settings.continues_last_message);
    if (continues && request.adds_generation_prompt == true) {
      throw ChatError("'continue_final_message' contradicts 'add_generation_prompt'");
    }
    return continues;
  }

  // Also sets where the reply starts.
  [[nodiscard]] ChatPrompt write_prompt(const chat::PromptWriter& writer, const ChatRequest& request, const Json& tools,
                                        const Json& variables, ReplyPlan& plan) const {
    History history = request.messages;
    for (ChatMessage& message : history) {
      if (message.role == "developer") message.role = "system";
    }
    if (plan.calling == Calling::kForced && !writer.shows_tools()) describe_tools(history, tools);
    if (!continues_last_message(request)) {
      ChatPrompt prompt = writer.write(std::move(history), tools, request.adds_generation_prompt != false, variables);
      plan.start = place_after(prompt, plan.syntax);
      return prompt;
    }
    const ChatMessage& last = request.messages.back();
    const bool is_thinking = last.content.empty() && last.calls.empty() && !last.reasoning.value_or("").empty();
    if (is_thinking && history.size() > 1 && !plan.syntax.reasoning.opening.empty()) {
      history.pop_back();
      ChatPrompt prompt = writer.write(std::move(history), tools, /*adds_generation_prompt=*/true, variables);
      continue_reasoning(prompt, *last.reasoning, plan.syntax);
      plan.start = Place::kReasoning;
      return prompt;
    }
    history.back().content += kContinuationMark;
    ChatPrompt prompt = writer.write(std::move(history), tools, /*adds_generation_prompt=*/false, variables);
    cut_at_continuation_mark(prompt);
    plan.start = place_after_prefill(prompt, last.content, plan.syntax);
    // This layout knows a call only at the start, and a forced one begins right here.
    if (plan.calling == Calling::kForced && plan.syntax.family->layout == chat::Layout::kWholeReply) {
      plan.start = Place::kStart;
    }
    return prompt;
  }

  const engine::Tokenizer& tokenizer;
  config::ChatSettings settings;
  Json default_variables;
  LoadedTemplate without_tools;
  LoadedTemplate with_tools;
  std::string syntax_name;
};

Chat::Chat(const engine::ModelInfo& model, const engine::Tokenizer& tokenizer, const config::ChatSettings& settings) {
  auto impl = std::make_shared<Impl>(Impl{.tokenizer = tokenizer, .settings = settings});
  const bool is_chosen = !settings.template_source.empty();
  impl->without_tools = load_template(is_chosen ? settings.template_source : model.chat_template, tokenizer);
  impl->with_tools = is_chosen || model.tool_chat_template.empty() ? impl->without_tools
                                                                   : load_template(model.tool_chat_template, tokenizer);
  impl->syntax_name = impl->with_tools.writer ? impl->with_tools.writer->syntax().family->name : "plain";
  impl->default_variables = settings.template_variables.empty()
                                ? Json::object()
                                : Json::parse(settings.template_variables, nullptr, /*allow_exceptions=*/false);
  if (!impl->default_variables.is_object()) impl->without_tools.fault = "--chat-template-kwargs is not a JSON object";
  impl_ = std::move(impl);
}

const std::string& Chat::fault() const { return impl_->without_tools.fault; }
const std::string& Chat::template_source() const { return impl_->without_tools.source; }
const std::string& Chat::syntax_name() const { return impl_->syntax_name; }

PreparedChat Chat::prepare(const ChatRequest& request) const {
  if (!fault().empty()) throw UnreadableTemplate(fault());
  if (request.messages.empty()) throw ChatError("The conversation has no messages");
  const bool offers_tools = !request.tools.empty() && request.tool_choice != ToolChoice::kNone;
  const LoadedTemplate& loaded = offers_tools ? impl_->with_tools : impl_->without_tools;
  if (!loaded.writer) throw UnreadableTemplate(loaded.fault);

  const config::ChatSettings& settings = impl_->settings;
  auto plan = std::make_shared<ReplyPlan>(
      ReplyPlan{.syntax = loaded.writer->syntax(),
                .extracts_reasoning = request.extracts_reasoning.value_or(settings.extracts_reasoning),
                .stop_strings = request.stop_strings,
                .end_tokens = loaded.end_tokens});
  plan_calls(request, *plan);
  const bool enforces_calls = loosen_calls(request, *plan);
  const auto [variables, budget_tokens] = chat::settle_reasoning(request, settings, impl_->default_variables);

  PreparedChat prepared;
  try {
    prepared.prompt =
        impl_->write_prompt(*loaded.writer, request, offers_tools ? Json(request.tools) : Json(), variables, *plan);
  } catch (const TemplateError& error) {
    throw ChatError(std::string("The model's chat template refused the conversation: ") + error.what());
  }
  prepared.rules = chat::make_reply_rules(*plan, request.answer_format, budget_tokens);
  if (!enforces_calls) prepared.rules.pattern.reset();
  prepared.make_parser = [plan, &tokenizer = impl_->tokenizer] { return chat::make_reply_splitter(plan, tokenizer); };
  return prepared;
}

}  // namespace outrider::server
