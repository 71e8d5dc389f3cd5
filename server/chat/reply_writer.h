// Gathers the parts of a reply into pieces: drops the white space around markers, and ends the answer at a stop string.
#pragma once

#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "engine/text/text_stream.h"
#include "server/chat/reply_parser.h"

namespace outrider::server::chat {

// After a stop string, nothing more is written.
class ReplyWriter {
 public:
  explicit ReplyWriter(std::vector<std::string> stop_strings) : answer_stream_(std::move(stop_strings)) {}

  // With `may_precede_marker`, white space waits until it is known whether text or a marker follows.
  void add_answer(char byte, bool may_precede_marker);
  void add_reasoning(char byte);
  // Text that is neither trimmed nor searched for stop strings.
  void add_verbatim(std::string_view text);
  void open_call(std::string_view name);
  void add_arguments(std::string_view json);
  // Drops the white space before a marker, and that after it unless it parts two texts.
  void pass_marker();

  // Both are called between characters.
  void take(std::vector<ReplyPiece>& pieces);
  void finish(std::vector<ReplyPiece>& pieces);

  [[nodiscard]] const std::optional<std::string>& matched_stop() const { return answer_stream_.matched_stop(); }

 private:
  void put(ReplyPiece::Kind kind, std::string_view text);
  void put_after_answer(ReplyPiece::Kind kind, std::string_view text);
  void release_answer();

  engine::TextStream answer_stream_;
  std::vector<ReplyPiece> pieces_;
  std::string answer_;  // not yet searched for stop strings
  std::string answer_space_;
  std::string reasoning_space_;
  bool has_answer_ = false;
  bool has_reasoning_ = false;
  bool follows_marker_ = false;  // with only white space since
};

}  // namespace outrider::server::chat
