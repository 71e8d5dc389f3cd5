#include "server/api/run.h"

#include <spdlog/spdlog.h>

#include <algorithm>

#include "engine/context_shift.h"
#include "server/api/reply_parts.h"

namespace outrider::server::api {
namespace {

Part::Kind part_kind(ReplyPiece::Kind kind) {
  if (kind == ReplyPiece::Kind::kReasoning) return Part::Kind::kReasoning;
  return kind == ReplyPiece::Kind::kText ? Part::Kind::kText : Part::Kind::kCall;
}

// The engine runs a few tokens past an end that only we see. They and their time are no part of the reply.
void leave_out_unused_tokens(engine::Finish& finish, int num_used) {
  if (finish.num_generated_tokens <= num_used) return;
  finish.generation_seconds *= static_cast<double>(num_used) / finish.num_generated_tokens;
  finish.num_generated_tokens = num_used;
}

// Their text is held in memory, so the choices of a request share what one reply may shift.
int max_tokens_of_choice(const CompletionRequest& request, int context_tokens) {
  const int num_asked = request.options.max_new_tokens;
  const int num_choices = static_cast<int>(request.prompts.size()) * request.choices_per_prompt;
  if (!request.options.shifts_context || num_choices == 1) return num_asked;
  const int share = context_tokens + engine::kMaxShiftedReplyTokens / num_choices;
  return num_asked < 0 ? share : std::min(num_asked, share);
}

}  // namespace

Run::Run(const Call& call, CompletionRequest request, std::unique_ptr<ReplyFormat> format)
    : service_(call.service),
      path_(call.path),
      request_id_(call.request.id),
      tally_(service_.recorder, call.request.arrival),
      completion_{std::move(request), {}},
      format_(std::move(format)) {
  const CompletionRequest& asked = completion_.request;
  for (size_t prompt_index = 0; prompt_index < asked.prompts.size(); ++prompt_index) {
    for (int copy = 0; copy < asked.choices_per_prompt; ++copy) {
      engine::Request one = asked.options;
      one.prompt = asked.prompts[prompt_index];
      one.max_new_tokens = max_tokens_of_choice(asked, service_.model.context_tokens);
      if (one.sampling.seed) *one.sampling.seed += copy;
      sources_.push_back({.generation = service_.engine.submit(std::move(one), call.wake),
                          .parser = asked.make_parser ? asked.make_parser() : nullptr,
                          .cutter = LineCutter(asked.line_limits)});
      completion_.choices.push_back({.index = completion_.choices.size(), .prompt_index = prompt_index});
    }
  }
  tally_.open(sources_.size());
}

Run::~Run() { log_outcome(); }

bool Run::advance(std::string* events) {
  try {
    for (Choice& choice : completion_.choices) {
      if (!choice.finish) take_output(choice, events);
    }
  } catch (...) {
    tally_.note_failure();
    throw;
  }
  return num_finished_ == completion_.choices.size();
}

void Run::take_output(Choice& choice, std::string* events) {
  Source& source = sources_[choice.index];
  engine::Output output = source.generation->take();
  for (const engine::TokenEvent& token : output.prompt_tokens) choice.prompt_tokens.add(token, /*is_scored=*/true);
  if (!output.tokens.empty()) record_tokens(source, static_cast<int>(output.tokens.size()));
  for (const engine::TokenEvent& token : output.tokens) {
    if (source.has_ended()) break;
    add_token(choice, token, events);
    if (source.has_ended()) source.generation->stop();
  }
  if (output.finish) finish(choice, std::move(*output.finish), events);
}

void Run::record_tokens(Source& source, int num_tokens) {
  const Clock::time_point now = Clock::now();
  if (!source.last_token_time) {
    service_.recorder.note_first_token(tally_.seconds_since_arrival());
    --num_tokens;
  }
  const std::chrono::duration<double> gap = now - source.last_token_time.value_or(now);
  if (num_tokens > 0) service_.recorder.note_later_tokens(num_tokens, gap.count());
  source.last_token_time = now;
}

void Run::add_token(Choice& choice, const engine::TokenEvent& token, std::string* events) {
  ++choice.num_tokens;
  if (ReplyParser* parser = sources_[choice.index].parser.get()) {
    std::vector<ReplyPiece> pieces;
    parser->add(token.token, pieces);
    for (const ReplyPiece& piece : pieces) add_piece(choice, piece, events);
  } else {
    add_plain_text(choice, token.text, events);
  }
  choice.tokens.add(token, /*is_scored=*/completion_.request.options.num_top_logprobs >= 0);
  if (events == nullptr) return count_kept_logprobs(token);
  format_->end_token(completion_, choice, *events);
  choice.tokens.clear();
}

// Counted as they come, since most requests allow far more tokens than their replies have.
void Run::count_kept_logprobs(const engine::TokenEvent& token) {
  if (completion_.request.options.num_top_logprobs >= 0) num_kept_logprobs_ += 1 + token.top_logprobs.size();
  if (num_kept_logprobs_ > kMaxKeptLogprobs) {
    throw ApiError::bad_field(
        "stream", "must be true for a reply with more than " + std::to_string(kMaxKeptLogprobs) + " log-probabilities");
  }
}

void Run::add_plain_text(Choice& choice, const std::string& text, std::string* events) {
  const ReplyPiece piece = {.text = sources_[choice.index].cutter.pass(text, Clock::now())};
  if (!piece.text.empty()) add_piece(choice, piece, events);
}

void Run::add_piece(Choice& choice, const ReplyPiece& piece, std::string* events) {
  const Part::Kind kind = part_kind(piece.kind);
  const bool opens_call = piece.kind == ReplyPiece::Kind::kCall;
  if (opens_call || choice.parts.empty() || choice.parts.back().kind != kind) {
    if (events != nullptr && !choice.parts.empty()) format_->close_part(choice, *events);
    choice.parts.push_back({.kind = kind, .id = random_id(""), .name = opens_call ? piece.text : ""});
    if (opens_call) ++choice.num_calls;
    if (events != nullptr) format_->open_part(choice, *events);
  }
  if (opens_call) return;
  choice.parts.back().text += piece.text;
  if (events != nullptr) format_->add_text(choice, piece.text, *events);
}

void Run::finish(Choice& choice, engine::Finish end, std::string* events) {
  tally_.count(end);
  const Source& source = sources_[choice.index];
  if (source.parser) {
    std::vector<ReplyPiece> pieces;
    source.parser->finish(pieces);
    for (const ReplyPiece& piece : pieces) add_piece(choice, piece, events);
    choice.num_reasoning_tokens = source.parser->num_reasoning_tokens();
  } else {
    add_plain_text(choice, end.text, events);
  }
  if (events != nullptr) format_->end_token(completion_, choice, *events);
  if (source.has_ended()) {
    end.reason = source.parser ? engine::FinishReason::kStopString : engine::FinishReason::kLength;
    end.detail = source.parser ? *source.parser->matched_stop() : "";
    leave_out_unused_tokens(end, choice.num_tokens);
  }
  choice.finish = std::move(end);
  ++num_finished_;
  if (events == nullptr) return;
  if (!choice.parts.empty()) format_->close_part(choice, *events);
  format_->finish_choice(completion_, choice, *events);
}

// Counts are sums, and times those of the slowest choice. Nothing that a client wrote is in the line.
void Run::log_outcome() const {
  const Usage usage = usage_of(completion_);
  if (num_finished_ < completion_.choices.size()) {
    spdlog::info("request {} {} {}: {} prompt tokens, {} generated, {:.0f} ms in all", request_id_, path_,
                 tally_.outcome(), usage.num_prompt_tokens, usage.num_generated_tokens,
                 tally_.seconds_since_arrival() * 1e3);
    return;
  }
  const auto longest_ms = [this](double engine::Finish::*phase) {
    double seconds = 0;
    for (const Choice& choice : completion_.choices) seconds = std::max(seconds, (*choice.finish).*phase);
    return seconds * 1e3;
  };
  spdlog::info(
      "request {} {} finished: {} prompt tokens ({} cached) in {:.0f} ms, {} generated in {:.0f} ms, {:.0f} ms in the "
      "queue, {:.0f} ms in all",
      request_id_, path_, usage.num_prompt_tokens, usage.num_cached_tokens, longest_ms(&engine::Finish::prompt_seconds),
      usage.num_generated_tokens, longest_ms(&engine::Finish::generation_seconds),
      longest_ms(&engine::Finish::queue_seconds), tally_.seconds_since_arrival() * 1e3);
}

}  // namespace outrider::server::api
