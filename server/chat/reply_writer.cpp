#include "server/chat/reply_writer.h"

#include <iterator>
#include <utility>

#include "server/chat/form.h"

namespace outrider::server::chat {

void ReplyWriter::add_answer(char byte, bool may_precede_marker) {
  if (is_space(byte) && (may_precede_marker || follows_marker_)) {
    if (has_answer_ || !follows_marker_) answer_space_ += byte;
    return;
  }
  (answer_ += std::exchange(answer_space_, {})) += byte;
  has_answer_ = true;
  follows_marker_ = false;
}

void ReplyWriter::add_reasoning(char byte) {
  if (is_space(byte)) {
    if (has_reasoning_) reasoning_space_ += byte;
    return;
  }
  put_after_answer(ReplyPiece::Kind::kReasoning, std::exchange(reasoning_space_, {}) + byte);
  has_reasoning_ = true;
}

void ReplyWriter::add_verbatim(std::string_view text) {
  put_after_answer(ReplyPiece::Kind::kText, std::exchange(answer_space_, {}).append(text));
}

void ReplyWriter::open_call(std::string_view name) {
  pass_marker();
  put_after_answer(ReplyPiece::Kind::kCall, name);
}

void ReplyWriter::add_arguments(std::string_view json) { put_after_answer(ReplyPiece::Kind::kArguments, json); }

void ReplyWriter::pass_marker() {
  answer_space_.clear();
  follows_marker_ = true;
}

void ReplyWriter::take(std::vector<ReplyPiece>& pieces) {
  release_answer();
  pieces.insert(pieces.end(), std::make_move_iterator(pieces_.begin()), std::make_move_iterator(pieces_.end()));
  pieces_.clear();
}

void ReplyWriter::finish(std::vector<ReplyPiece>& pieces) {
  if (!follows_marker_) answer_ += std::exchange(answer_space_, {});
  put_after_answer(ReplyPiece::Kind::kText, "");
  take(pieces);
}

void ReplyWriter::put(ReplyPiece::Kind kind, std::string_view text) {
  if (text.empty()) return;
  if (pieces_.empty() || pieces_.back().kind != kind || kind == ReplyPiece::Kind::kCall) pieces_.push_back({kind});
  pieces_.back().text += text;
}

// A stop string does not reach across other parts, so what was held back for one is let go first.
void ReplyWriter::put_after_answer(ReplyPiece::Kind kind, std::string_view text) {
  release_answer();
  put(ReplyPiece::Kind::kText, answer_stream_.finish());
  if (!matched_stop()) put(kind, text);
}

void ReplyWriter::release_answer() {
  if (!answer_.empty()) put(ReplyPiece::Kind::kText, answer_stream_.push(std::exchange(answer_, {})));
}

}  // namespace outrider::server::chat
