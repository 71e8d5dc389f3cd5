#include "server/api/completion.h"

#include <nlohmann/json.hpp>
#include <utility>

#include "server/api/run.h"

namespace outrider::server::api {
namespace {

// Each choice has its own copy, which a native reply repeats.
constexpr size_t kMaxBiasesOfAllChoices = 250'000;

void check_size(const CompletionRequest& request, int context_tokens) {
  const size_t num_choices = request.prompts.size() * request.choices_per_prompt;
  if (num_choices > kMaxChoices) {
    throw ApiError::bad_field("n", "times the number of prompts must be at most " + std::to_string(kMaxChoices));
  }
  if (num_choices > 1 && num_choices * request.options.sampling.logit_bias.size() > kMaxBiasesOfAllChoices) {
    throw ApiError::bad_field("logit_bias",
                              "entries times choices must be at most " + std::to_string(kMaxBiasesOfAllChoices));
  }
  size_t num_prompt_tokens = 0;  // of all choices
  for (const auto& prompt : request.prompts) {
    if (prompt.empty()) throw ApiError(400, "The prompt is empty");
    if (prompt.size() >= static_cast<size_t>(context_tokens)) {
      throw ApiError::prompt_too_long(prompt.size(), context_tokens);
    }
    num_prompt_tokens += prompt.size() * request.choices_per_prompt;
  }
  if (request.options.scores_prompt && num_prompt_tokens * (1 + request.options.num_top_logprobs) > kMaxKeptLogprobs) {
    throw ApiError::bad_field("echo", "would give more than " + std::to_string(kMaxKeptLogprobs) +
                                          " log-probabilities; send fewer prompts at once, or lower 'logprobs'");
  }
}

class WholeReply final : public http::DeferredResponse {
 public:
  WholeReply(const Call& call, CompletionRequest request, std::unique_ptr<ReplyFormat> format)
      : run_(call, std::move(request), std::move(format)) {}

  std::optional<http::Response> poll() override {
    try {
      if (!run_.advance(nullptr)) return std::nullopt;
      body_.set_document(run_.format().whole(run_.completion(), body_));
    } catch (const ApiError& error) {
      return word_error(run_.path(), error);
    }
    http::Response response;
    response.is_partial = !body_.write(response.body, kMaxWholeBodyBytes);
    return response;
  }

  bool poll_rest(std::string& body) override { return body_.write(body, kBodyPartBytes); }

 private:
  Run run_;
  LongJson body_;
};

class StreamedReply final : public http::EventStream {
 public:
  StreamedReply(const Call& call, CompletionRequest request, std::unique_ptr<ReplyFormat> format)
      : run_(call, std::move(request), std::move(format)) {}

  bool poll(std::string& events) override {
    if (!std::exchange(is_open_, true)) run_.format().open_stream(run_.completion(), events);
    try {
      if (!run_.advance(&events)) return false;
      run_.format().close_stream(run_.completion(), events);
    } catch (const ApiError& error) {
      run_.format().fail_stream(error, events);
    }
    return true;
  }

  void interrupt(int status, const std::string& message, std::string& events) override {
    if (!std::exchange(is_open_, true)) run_.format().open_stream(run_.completion(), events);
    run_.note_failure(status == 503 ? engine::FinishReason::kCancelled : engine::FinishReason::kError);
    run_.format().fail_stream(ApiError(status, message), events);
  }

 private:
  Run run_;
  bool is_open_ = false;
};

}  // namespace

std::string Choice::joined(Part::Kind kind) const {
  std::string text;
  for (const Part& part : parts) {
    if (part.kind == kind) text += part.text;
  }
  return text;
}

bool Choice::is_cut_short() const {
  using enum engine::FinishReason;
  return finish && (finish->reason == kLength || finish->reason == kContextFull);
}

http::Reply start_completion(const Call& call, CompletionRequest request, std::unique_ptr<ReplyFormat> format) {
  check_size(request, call.service.model.context_tokens);
  if (request.stream) return std::make_unique<StreamedReply>(call, std::move(request), std::move(format));
  return std::make_unique<WholeReply>(call, std::move(request), std::move(format));
}

}  // namespace outrider::server::api
