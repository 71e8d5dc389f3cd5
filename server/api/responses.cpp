// OpenAI's Responses: the reply and its events.
#include <ctime>

#include "server/api/options.h"
#include "server/api/reply_parts.h"
#include "server/api/responses_request.h"

namespace outrider::server::api {
namespace {

Json content_json(const Part& part) {
  if (part.kind == Part::Kind::kReasoning) return {{"type", "reasoning_text"}, {"text", part.text}};
  return {{"type", "output_text"}, {"text", part.text}, {"annotations", Json::array()}, {"logprobs", Json::array()}};
}

// Arguments of another shape are handed over as they are.
std::string custom_input(const Part& call) {
  const Json arguments = object_or_empty(call.text);
  const auto input = arguments.find(kCustomToolParameter);
  return input != arguments.end() && input->is_string() ? input->get<std::string>() : call.text;
}

// The prompt's tokens are cached at no charge, so none count as written.
Json responses_usage_json(const Completion& completion) {
  const Usage usage = usage_of(completion);
  return {{"input_tokens", usage.num_prompt_tokens},
          {"input_tokens_details", {{"cached_tokens", usage.num_cached_tokens}, {"cache_write_tokens", 0}}},
          {"output_tokens", usage.num_generated_tokens},
          {"output_tokens_details", {{"reasoning_tokens", usage.num_reasoning_tokens}}},
          {"total_tokens", usage.num_prompt_tokens + usage.num_generated_tokens}};
}

// A response repeats the settings that it was made with.
Json empty_response(const Call& call, const engine::SamplingParams& sampling, ResponsesRequest& request) {
  Json response = {{"id", random_id("resp_")},
                   {"object", "response"},
                   {"created_at", std::time(nullptr)},
                   {"status", "in_progress"},
                   {"model", call.service.model_id},
                   {"output", Json::array()},
                   {"usage", nullptr},
                   {"error", nullptr},
                   {"incomplete_details", nullptr},
                   {"previous_response_id", nullptr},
                   {"store", false},
                   {"truncation", "disabled"},
                   {"tools", std::move(request.accepted_tools)}};
  const Json defaults = {{"instructions", nullptr},    {"max_output_tokens", nullptr},
                         {"metadata", Json::object()}, {"parallel_tool_calls", true},
                         {"reasoning", nullptr},       {"temperature", sampling.temperature},
                         {"top_p", sampling.top_p},    {"text", {{"format", {{"type", "text"}}}}},
                         {"tool_choice", "auto"}};
  for (const auto& [key, fallback] : defaults.get_ref<const Json::object_t&>()) {
    const Field given = call.body[key];
    response[key] = given ? given.json() : fallback;
  }
  return response;
}

class ResponsesFormat final : public ReplyFormat {
 public:
  ResponsesFormat(Json response, std::unordered_map<std::string, DeclaredTool> tools)
      : response_(std::move(response)), tools_(std::move(tools)) {}

  Json whole(const Completion& completion, LongJson& /*body*/) override {
    const Choice& choice = completion.choices.front();
    for (const Part& part : choice.parts) response_["output"].push_back(closed_item(choice, part));
    conclude(completion);
    return std::move(response_);
  }

  void open_stream(const Completion& /*completion*/, std::string& events) override {
    send("response.created", {{"response", response_}}, events);
    send("response.in_progress", {{"response", response_}}, events);
  }

  void open_part(const Choice& choice, std::string& events) override {
    const Part& part = choice.parts.back();
    Json item = item_json(part, "in_progress");
    place_ = {{"item_id", item["id"]}, {"output_index", choice.parts.size() - 1}};
    send("response.output_item.added", {{"output_index", choice.parts.size() - 1}, {"item", std::move(item)}}, events);
    if (part.kind == Part::Kind::kCall) return;
    place_["content_index"] = 0;
    send_in_item("response.content_part.added", {{"part", content_json(part)}}, events);
  }

  void add_text(const Choice& choice, const std::string& text, std::string& events) override {
    const Part& part = choice.parts.back();
    if (part.kind == Part::Kind::kReasoning) {
      send_in_item("response.reasoning_text.delta", {{"delta", text}}, events);
    } else if (part.kind == Part::Kind::kText) {
      send_in_item("response.output_text.delta", {{"delta", text}, {"logprobs", Json::array()}}, events);
    } else if (!tool_of(part).is_custom) {  // a custom tool's input is known only once the arguments are whole
      send_in_item("response.function_call_arguments.delta", {{"delta", text}}, events);
    }
  }

  void close_part(const Choice& choice, std::string& events) override {
    const Part& part = choice.parts.back();
    if (part.kind == Part::Kind::kCall) {
      close_call(part, events);
    } else {
      close_content(part, events);
    }
    Json item = closed_item(choice, part);
    send("response.output_item.done", {{"output_index", choice.parts.size() - 1}, {"item", item}}, events);
    response_["output"].push_back(std::move(item));
  }

  void finish_choice(const Completion& completion, const Choice& choice, std::string& events) override {
    conclude(completion);
    send(choice.is_cut_short() ? "response.incomplete" : "response.completed", {{"response", response_}}, events);
  }

  // The SDK raises on the first of these events, for its `error`, and Codex reads the second.
  void fail_stream(const ApiError& error, std::string& events) override {
    const Json cause = {{"code", "server_error"}, {"message", error.what()}, {"param", nullptr}};
    Json fields = cause;
    fields["error"] = cause;
    send("error", fields, events);
    response_["status"] = "failed";
    response_["error"] = cause;
    send("response.failed", {{"response", response_}}, events);
  }

 private:
  // A model may call a function that nobody declared.
  [[nodiscard]] DeclaredTool tool_of(const Part& call) const {
    const auto found = tools_.find(call.name);
    return found != tools_.end() ? found->second : DeclaredTool{.name = call.name};
  }

  // Without the content of a message or of reasoning.
  [[nodiscard]] Json item_json(const Part& part, const char* status) const {
    const auto item = [&](const char* id_prefix, const char* type, const Json& fields) {
      Json result = {{"id", id_prefix + part.id}, {"type", type}, {"status", status}};
      result.update(fields);
      return result;
    };
    const Json none = Json::array();
    if (part.kind == Part::Kind::kReasoning) return item("rs_", "reasoning", {{"summary", none}, {"content", none}});
    if (part.kind == Part::Kind::kText) return item("msg_", "message", {{"role", "assistant"}, {"content", none}});
    const DeclaredTool tool = tool_of(part);
    Json call = {{"call_id", "call_" + part.id}, {"name", tool.name}};
    if (!tool.group.empty()) call["namespace"] = tool.group;
    call[tool.is_custom ? "input" : "arguments"] = tool.is_custom ? custom_input(part) : part.text;
    return tool.is_custom ? item("ctc_", "custom_tool_call", call) : item("fc_", "function_call", call);
  }

  [[nodiscard]] Json closed_item(const Choice& choice, const Part& part) const {
    Json item = item_json(part, choice.is_cut_short() && &part == &choice.parts.back() ? "incomplete" : "completed");
    if (part.kind != Part::Kind::kCall) item["content"].push_back(content_json(part));
    return item;
  }

  void close_call(const Part& call, std::string& events) {
    const DeclaredTool tool = tool_of(call);
    if (!tool.is_custom) {
      send_in_item("response.function_call_arguments.done", {{"name", tool.name}, {"arguments", call.text}}, events);
      return;
    }
    const std::string input = custom_input(call);
    send_in_item("response.custom_tool_call_input.delta", {{"delta", input}}, events);
    send_in_item("response.custom_tool_call_input.done", {{"input", input}}, events);
  }

  void close_content(const Part& part, std::string& events) {
    if (part.kind == Part::Kind::kReasoning) {
      send_in_item("response.reasoning_text.done", {{"text", part.text}}, events);
    } else {
      send_in_item("response.output_text.done", {{"text", part.text}, {"logprobs", Json::array()}}, events);
    }
    send_in_item("response.content_part.done", {{"part", content_json(part)}}, events);
  }

  void conclude(const Completion& completion) {
    const Choice& choice = completion.choices.front();
    if (choice.is_cut_short()) {
      response_["status"] = "incomplete";
      response_["incomplete_details"] = {{"reason", "max_output_tokens"}};
    } else {
      response_["status"] = "completed";
      response_["completed_at"] = std::time(nullptr);
    }
    response_["usage"] = responses_usage_json(completion);
    response_["timings"] = timings_json(*choice.finish);
  }

  void send(const char* type, const Json& fields, std::string& events) {
    Json event = {{"type", type}, {"sequence_number", num_events_++}};
    event.update(fields);
    append_named_event(events, event);
  }

  void send_in_item(const char* type, const Json& fields, std::string& events) {
    Json placed = place_;
    placed.update(fields);
    send(type, placed, events);
  }

  Json response_;  // with the items that are done
  std::unordered_map<std::string, DeclaredTool> tools_;
  Json place_;  // the fields with which an event names the open item
  int64_t num_events_ = 0;
};

void refuse_logprobs(const Field& body) {
  if (const Field top = body["top_logprobs"]; top.integer_or(0, 0) > 0) top.refuse_unsupported();
  for (const Field entry : body["include"]) {
    if (entry.string() == "message.output_text.logprobs") entry.refuse_unsupported();
  }
}

}  // namespace

http::Reply post_responses(const Call& call) {
  refuse_logprobs(call.body);
  ResponsesRequest asked = read_responses_request(call.body);
  CompletionRequest request = read_options(call.service, call.body, RouteKind::kOneChat);
  int& max_new_tokens = request.options.max_new_tokens;
  max_new_tokens = call.body["max_output_tokens"].integer_or(max_new_tokens, 0);
  Json response = empty_response(call, request.options.sampling, asked);
  auto format = std::make_unique<ResponsesFormat>(std::move(response), std::move(asked.tools));
  return start_chat(call, std::move(asked.conversation), std::move(request), std::move(format));
}

http::Reply post_responses_input_tokens(const Call& call) {
  return input_tokens_response(count_prompt_tokens(call.service, read_responses_request(call.body).conversation));
}

}  // namespace outrider::server::api
