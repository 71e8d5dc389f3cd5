// The choices of one request while the engine works on them.
#pragma once

#include <chrono>
#include <memory>
#include <string>
#include <string_view>
#include <vector>

#include "server/api/completion.h"
#include "server/api/tally.h"

namespace outrider::server::api {

// A whole reply holds them until it has been sent, in up to 12 bytes each.
inline constexpr size_t kMaxKeptLogprobs = 1'000'000;

// Destroying it cancels what has not finished, and writes the request's line in the log.
class Run {
 public:
  Run(const Call& call, CompletionRequest request, std::unique_ptr<ReplyFormat> format);
  Run(const Run&) = delete;
  Run& operator=(const Run&) = delete;
  ~Run();

  // Takes what the engine has, and returns whether all is done. `events` is null unless the reply is a stream.
  // Throws ApiError, which ends the run.
  bool advance(std::string* events);
  // The server ends the run, and not its client.
  void note_failure(engine::FinishReason reason) { tally_.note_failure(reason); }

  [[nodiscard]] const Completion& completion() const { return completion_; }
  [[nodiscard]] ReplyFormat& format() const { return *format_; }
  [[nodiscard]] std::string_view path() const { return path_; }

 private:
  using Clock = std::chrono::steady_clock;

  // Where one choice comes from.
  struct Source {
    // Whether the reply has ended for a cause that the engine does not see.
    [[nodiscard]] bool has_ended() const { return parser ? parser->matched_stop().has_value() : cutter.has_cut(); }

    std::unique_ptr<engine::Generation> generation;
    std::unique_ptr<ReplyParser> parser;  // or null
    LineCutter cutter;
    std::optional<Clock::time_point> last_token_time;
  };

  void take_output(Choice& choice, std::string* events);
  void record_tokens(Source& source, int num_tokens);
  void add_token(Choice& choice, const engine::TokenEvent& token, std::string* events);
  void count_kept_logprobs(const engine::TokenEvent& token);
  void add_plain_text(Choice& choice, const std::string& text, std::string* events);
  void add_piece(Choice& choice, const ReplyPiece& piece, std::string* events);
  void finish(Choice& choice, engine::Finish end, std::string* events);
  void log_outcome() const;

  const Service& service_;
  std::string_view path_;
  std::string request_id_;
  Tally tally_;
  Completion completion_;
  std::unique_ptr<ReplyFormat> format_;
  std::vector<Source> sources_;  // one for each choice
  size_t num_finished_ = 0;
  size_t num_kept_logprobs_ = 0;
};

}  // namespace outrider::server::api
