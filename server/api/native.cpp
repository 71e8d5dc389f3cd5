// llama-server's own routes.
#include <algorithm>
#include <nlohmann/json.hpp>
#include <utility>

#include "engine/context_shift.h"
#include "engine/text/utf8.h"
#include "server/api/infill.h"
#include "server/api/options.h"
#include "server/api/prompts.h"
#include "server/api/reply_parts.h"

namespace outrider::server::api {
namespace {

constexpr size_t kMaxResponseFields = 256;
constexpr size_t kMaxDetokenizedBytes = size_t{32} << 20U;  // a token of a few bytes in JSON may spell hundreds

const char* stop_type(engine::FinishReason reason) {
  if (reason == engine::FinishReason::kEndToken) return "eos";
  return reason == engine::FinishReason::kStopString ? "word" : "limit";
}

// Those that are still in the context, but for the last, which was never computed.
int count_held_tokens(const Service& service, const engine::Request& options, const engine::Finish& finish) {
  const int context_tokens = service.model.context_tokens;
  const int num_tokens = finish.num_prompt_tokens + std::max(0, finish.num_generated_tokens - 1);
  if (num_tokens < context_tokens) return num_tokens;
  const engine::ContextShift shift(options, finish.num_prompt_tokens, context_tokens, service.tokenizer.adds_bos());
  return context_tokens - shift.num_discarded_tokens + (num_tokens - context_tokens) % shift.num_discarded_tokens;
}

Json piece_json(const Service& service, TokenId token) {
  const std::string_view piece = service.tokenizer.piece(token);
  return {{"id", token}, {"piece", engine::is_valid_utf8(piece) ? Json(piece) : bytes_json(piece)}};
}

// "a/b" is the member b of the member a. Null if there is none.
const Json* find_path(const Json& object, std::string_view path) {
  const size_t slash = path.find('/');
  const auto member = object.find(path.substr(0, slash));
  if (member == object.end()) return nullptr;
  return slash == std::string_view::npos ? &*member : find_path(*member, path.substr(slash + 1));
}

class NativeFormat final : public ReplyFormat {
 public:
  explicit NativeFormat(const Call& call)
      : service_(call.service), returns_tokens_(call.body["return_tokens"].boolean_or(false)) {
    const Field fields = call.body["response_fields"];
    if (!fields) return;
    if (fields.array_size() > kMaxResponseFields) {
      fields.refuse("has more than " + std::to_string(kMaxResponseFields) + " entries");
    }
    for (size_t i = 0; i < fields.array_size(); ++i) kept_fields_.push_back(fields.at(i).string());
  }

  Json whole(const Completion& completion, LongJson& body) override {
    Json results = Json::array();
    for (const Choice& choice : completion.choices) {
      Json result = part(completion, choice, choice.joined(Part::Kind::kText), &body);
      results.push_back(finished(std::move(result), completion, choice));
    }
    return results.size() == 1 ? std::move(results[0]) : std::move(results);
  }

  void add_text(const Choice& /*choice*/, const std::string& text, std::string& /*events*/) override { held_ += text; }

  void end_token(const Completion& completion, const Choice& choice, std::string& events) override {
    if (held_.empty() && choice.tokens.size() == 0) return;
    append_json_event(events, part(completion, choice, std::exchange(held_, {}), /*body=*/nullptr));
  }

  void finish_choice(const Completion& completion, const Choice& choice, std::string& events) override {
    append_json_event(events, finished(part(completion, choice, "", /*body=*/nullptr), completion, choice));
  }

 private:
  // `body` is null for a stream.
  [[nodiscard]] Json part(const Completion& completion, const Choice& choice, std::string text, LongJson* body) const {
    const TokenList& tokens = choice.tokens;
    const size_t num_ids = body == nullptr || returns_tokens_ ? tokens.size() : 0;
    Json result = {
        {"index", choice.index},
        {"content", std::move(text)},
        {"tokens", list_json(body, {num_ids, [&tokens](size_t index) { return Json(tokens.ids()[index]); }})},
        {"stop", false},
        {"id_slot", choice.finish ? choice.finish->slot_id : -1},
        {"tokens_predicted", choice.num_tokens},
        {"tokens_evaluated", completion.request.prompts[choice.prompt_index].size()}};
    if (completion.request.options.num_top_logprobs >= 0 && tokens.size() > 0) {
      result["completion_probabilities"] = list_json(body, logprobs_list(service_, tokens, tokens.size()));
    }
    return result;
  }

  [[nodiscard]] Json finished(Json result, const Completion& completion, const Choice& choice) const {
    const engine::Finish& finish = *choice.finish;
    result["stop"] = true;
    result["model"] = service_.model_id;
    result["prompt"] = service_.tokenizer.decode(completion.request.prompts[choice.prompt_index]);
    result["generation_settings"] = settings_json(completion.request);
    result["has_new_line"] = choice.joined(Part::Kind::kText).find('\n') != std::string::npos;
    result["truncated"] = finish.was_shifted || finish.reason == engine::FinishReason::kContextFull;
    result["stop_type"] = stop_type(finish.reason);
    result["stopping_word"] = finish.reason == engine::FinishReason::kStopString ? finish.detail : "";
    result["tokens_cached"] = count_held_tokens(service_, completion.request.options, finish);
    result["timings"] = timings_json(finish);
    if (kept_fields_.empty()) return result;
    Json kept = Json::object();
    for (const std::string& path : kept_fields_) {
      if (const Json* value = find_path(result, path)) kept[path] = *value;
    }
    return kept;
  }

  const Service& service_;
  bool returns_tokens_;
  std::vector<std::string> kept_fields_;
  std::string held_;  // until its token can go with it
};

}  // namespace

http::Reply post_completion(const Call& call) {
  CompletionRequest request = read_options(call.service, call.body, RouteKind::kNative);
  auto format = std::make_unique<NativeFormat>(call);
  request.prompts = read_prompts(call.service, call.body["prompt"]);
  return start_completion(call, std::move(request), std::move(format));
}

http::Reply post_infill(const Call& call) {
  CompletionRequest request = read_options(call.service, call.body, RouteKind::kNative);
  auto format = std::make_unique<NativeFormat>(call);
  request.prompts = {read_infill_prompt(call.service, call.body, request.options.max_new_tokens)};
  return start_completion(call, std::move(request), std::move(format));
}

http::Reply post_tokenize(const Call& call) {
  const engine::EncodeOptions options = {.add_special = call.body["add_special"].boolean_or(false),
                                         .parse_special = call.body["parse_special"].boolean_or(true)};
  const bool with_pieces = call.body["with_pieces"].boolean_or(false);
  const Field content = call.body["content"];
  const std::vector<TokenId> tokens = content ? read_tokens(call.service, content, options) : std::vector<TokenId>();
  // Written entry by entry: as one document, the tokens of a large text would take gigabytes.
  std::string body = R"({"tokens":[)";
  for (size_t i = 0; i < tokens.size(); ++i) {
    if (i > 0) body += ',';
    body += with_pieces ? to_text(piece_json(call.service, tokens[i])) : std::to_string(tokens[i]);
  }
  return http::Response{.body = std::move(body) + "]}"};
}

http::Reply post_detokenize(const Call& call) {
  std::vector<TokenId> tokens;
  if (const Field ids = call.body["tokens"]) {
    size_t text_bytes = 0;
    for (size_t i = 0; i < ids.array_size(); ++i) {
      tokens.push_back(read_token(call.service, ids.at(i)));
      text_bytes += call.service.tokenizer.piece(tokens.back()).size();
      if (text_bytes > kMaxDetokenizedBytes) ids.refuse("spell more than 32 MiB of text");
    }
  }
  return json_response({{"content", engine::replace_invalid_utf8(call.service.tokenizer.decode(tokens))}});
}

}  // namespace outrider::server::api
