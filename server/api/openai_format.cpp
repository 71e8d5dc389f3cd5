#include "server/api/openai_format.h"

#include <algorithm>
#include <ctime>

#include "server/api/reply_parts.h"

namespace outrider::server::api {
namespace {

Json with_totals(Json reply, const Completion& completion) {
  const Usage usage = usage_of(completion);
  reply["usage"] = {{"prompt_tokens", usage.num_prompt_tokens},
                    {"completion_tokens", usage.num_generated_tokens},
                    {"total_tokens", usage.num_prompt_tokens + usage.num_generated_tokens},
                    {"prompt_tokens_details", {{"cached_tokens", usage.num_cached_tokens}}},
                    {"completion_tokens_details", {{"reasoning_tokens", usage.num_reasoning_tokens}}}};
  reply["timings"] = timings_json(*completion.choices.front().finish);
  return reply;
}

}  // namespace

OpenAiFormat::OpenAiFormat(const Call& call, const char* id_prefix, const char* object)
    : service_(call.service),
      envelope_({{"id", random_id(id_prefix)},
                 {"object", object},
                 {"created", std::time(nullptr)},
                 {"model", service_.model_id},
                 {"system_fingerprint", kBuildName},
                 {"choices", Json::array()}}),
      streams_usage_(call.body["stream_options"]["include_usage"].boolean_or(false)) {}

Json OpenAiFormat::whole(const Completion& completion, LongJson& body) {
  Json reply = envelope_;
  for (const Choice& choice : completion.choices) {
    Json entry = whole_entry(completion, choice, body);
    entry["finish_reason"] = finish_reason(choice);
    reply["choices"].push_back(std::move(entry));
  }
  return with_totals(std::move(reply), completion);
}

void OpenAiFormat::finish_choice(const Completion& /*completion*/, const Choice& choice, std::string& events) {
  Json entry = last_entry(choice);
  entry["finish_reason"] = finish_reason(choice);
  Json last = chunk(std::move(entry));
  last["timings"] = timings_json(*choice.finish);
  append_json_event(events, last);
}

void OpenAiFormat::close_stream(const Completion& completion, std::string& events) {
  if (streams_usage_) append_json_event(events, with_totals(envelope_, completion));
  http::append_event(events, "[DONE]");
}

const char* OpenAiFormat::finish_reason(const Choice& choice) const {
  return choice.is_cut_short() ? "length" : "stop";
}

Json OpenAiFormat::make_entry(const Choice& choice, const char* key, Json value, Json logprobs) {
  return {
      {"index", choice.index}, {key, std::move(value)}, {"logprobs", std::move(logprobs)}, {"finish_reason", nullptr}};
}

void OpenAiFormat::append_chunk(std::string& events, Json entry) const {
  append_json_event(events, chunk(std::move(entry)));
}

size_t OpenAiFormat::num_shown(const Completion& completion, const Choice& choice) const {
  const std::vector<TokenId>& chosen = completion.request.options.end_tokens;
  const std::vector<TokenId>& end_tokens = chosen.empty() ? service_.tokenizer.end_tokens() : chosen;
  const bool ends = choice.tokens.size() > 0 && std::ranges::count(end_tokens, choice.tokens.ids().back()) > 0;
  return choice.tokens.size() - (ends ? 1 : 0);
}

Json OpenAiFormat::chunk(Json entry) const {
  Json result = envelope_;
  result["choices"].push_back(std::move(entry));
  return result;
}

}  // namespace outrider::server::api
