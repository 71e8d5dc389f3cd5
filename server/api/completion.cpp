#include "server/api/completion.h"

#include <spdlog/spdlog.h>

#include <nlohmann/json.hpp>

#include "server/api/error.h"

namespace outrider::server::api {
namespace {

// A whole reply is built in memory, where each log-probability and each echoed bias takes some hundred bytes.
constexpr size_t kMaxWholeReplyLogprobs = 1'000'000;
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
  for (const auto& prompt : request.prompts) {
    if (prompt.empty()) throw ApiError(400, "The prompt is empty");
    if (prompt.size() >= static_cast<size_t>(context_tokens)) {
      throw ApiError::prompt_too_long(prompt.size(), context_tokens);
    }
  }
}

void check_finish(const engine::Finish& finish) {
  if (finish.reason == engine::FinishReason::kError) throw ApiError(500, finish.detail);
  if (finish.reason == engine::FinishReason::kCancelled) throw ApiError(503, "The server is shutting down");
}

// The choices of one request while the engine works on them. Destroying it cancels them.
class Run {
 public:
  Run(const Call& call, CompletionRequest request, std::unique_ptr<ReplyFormat> format)
      : completion_{std::move(request), {}}, format_(std::move(format)) {
    const CompletionRequest& asked = completion_.request;
    for (size_t prompt_index = 0; prompt_index < asked.prompts.size(); ++prompt_index) {
      for (int copy = 0; copy < asked.choices_per_prompt; ++copy) {
        engine::Request one = asked.options;
        one.prompt = asked.prompts[prompt_index];
        if (one.sampling.seed) *one.sampling.seed += copy;
        generations_.push_back(call.service.engine.submit(std::move(one), call.wake));
        completion_.choices.push_back({.index = completion_.choices.size(), .prompt_index = prompt_index});
      }
    }
  }

  // Takes what the engine has, and returns whether all is done. `events` is null unless the reply is a stream.
  bool advance(std::string* events) {
    for (Choice& choice : completion_.choices) {
      if (choice.finish) continue;
      engine::Output output = generations_[choice.index]->take();
      for (engine::TokenEvent& token : output.tokens) add_token(choice, std::move(token), events);
      if (output.finish) finish(choice, std::move(*output.finish), events);
    }
    return num_finished_ == completion_.choices.size();
  }

  [[nodiscard]] const Completion& completion() const { return completion_; }
  [[nodiscard]] ReplyFormat& format() const { return *format_; }

 private:
  void add_token(Choice& choice, engine::TokenEvent token, std::string* events) {
    ++choice.num_tokens;
    if (events != nullptr) format_->add_text(completion_, choice, token.text, {&token, 1}, *events);
    choice.text += token.text;
    if (events == nullptr) keep_token(choice, std::move(token));
  }

  // Counted as they come, since most requests allow far more tokens than their replies have.
  void keep_token(Choice& choice, engine::TokenEvent token) {
    if (completion_.request.options.num_top_logprobs >= 0) num_kept_logprobs_ += 1 + token.top_logprobs.size();
    if (num_kept_logprobs_ > kMaxWholeReplyLogprobs) {
      throw ApiError::bad_field("stream", "must be true for a reply with more than " +
                                              std::to_string(kMaxWholeReplyLogprobs) + " log-probabilities");
    }
    choice.tokens.push_back(std::move(token));
  }

  void finish(Choice& choice, engine::Finish end, std::string* events) {
    check_finish(end);
    spdlog::info("{} prompt tokens in {:.0f} ms, {} generated in {:.0f} ms, after {:.0f} ms in the queue",
                 end.num_prompt_tokens, end.prompt_seconds * 1e3, end.num_generated_tokens,
                 end.generation_seconds * 1e3, end.queue_seconds * 1e3);
    if (events != nullptr && !end.text.empty()) format_->add_text(completion_, choice, end.text, {}, *events);
    choice.text += end.text;
    choice.finish = std::move(end);
    ++num_finished_;
    if (events != nullptr) format_->finish_choice(completion_, choice, *events);
  }

  Completion completion_;
  std::unique_ptr<ReplyFormat> format_;
  std::vector<std::unique_ptr<engine::Generation>> generations_;  // one for each choice
  size_t num_finished_ = 0;
  size_t num_kept_logprobs_ = 0;
};

class WholeReply final : public http::DeferredResponse {
 public:
  explicit WholeReply(Run run) : run_(std::move(run)) {}

  std::optional<http::Response> poll() override {
    try {
      if (!run_.advance(nullptr)) return std::nullopt;
      return json_response(run_.format().whole(run_.completion()));
    } catch (const ApiError& error) {
      return error.response();
    }
  }

 private:
  Run run_;
};

class StreamedReply final : public http::EventStream {
 public:
  explicit StreamedReply(Run run) : run_(std::move(run)) {}

  bool poll(std::string& events) override {
    if (!std::exchange(is_open_, true)) run_.format().open_stream(run_.completion(), events);
    try {
      if (!run_.advance(&events)) return false;
      run_.format().close_stream(run_.completion(), events);
    } catch (const ApiError& error) {
      http::append_event(events, error.response().body);
    }
    return true;
  }

 private:
  Run run_;
  bool is_open_ = false;
};

}  // namespace

http::Reply start_completion(const Call& call, CompletionRequest request, std::unique_ptr<ReplyFormat> format) {
  check_size(request, call.service.model.context_tokens);
  const bool stream = request.stream;
  Run run(call, std::move(request), std::move(format));
  if (stream) return std::make_unique<StreamedReply>(std::move(run));
  return std::make_unique<WholeReply>(std::move(run));
}

}  // namespace outrider::server::api
