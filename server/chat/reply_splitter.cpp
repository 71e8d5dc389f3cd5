#include "server/chat/reply_splitter.h"

#include <algorithm>

#include "engine/text/text_stream.h"
#include "server/chat/argument_reader.h"
#include "server/chat/form.h"
#include "server/chat/reply_writer.h"

namespace outrider::server::chat {
namespace {

// What turns out to be no call is read again as text, and only this much of its end is searched for another call.
// Searching all of it would take quadratic time.
constexpr size_t kSearchedAgainBytes = 64;

// Every decision is made on the text alone, and waits until more text cannot change it. So tokens' bounds do not
// matter.
class ReplySplitter final : public ReplyParser {
 public:
  ReplySplitter(std::shared_ptr<const ReplyPlan> plan, const engine::Tokenizer& tokenizer)
      : plan_(std::move(plan)), tokenizer_(tokenizer), writer_(plan_->stop_strings), place_(plan_->start) {}

  void add(TokenId token, std::vector<ReplyPiece>& pieces) override {
    if (has_ended_ || writer_.matched_stop() || !adds_text(token)) return;
    const bool was_reasoning = place_ == Place::kReasoning;
    text_ += characters_.push(tokenizer_.piece(token));
    advance();
    if (was_reasoning || place_ == Place::kReasoning) ++num_reasoning_tokens_;
    writer_.take(pieces);
  }

  void finish(std::vector<ReplyPiece>& pieces) override {
    text_ += characters_.finish();
    is_whole_ = true;
    advance();
    has_ended_ = true;
    writer_.finish(pieces);
  }

  [[nodiscard]] std::optional<std::string> matched_stop() const override { return writer_.matched_stop(); }
  [[nodiscard]] int num_reasoning_tokens() const override { return num_reasoning_tokens_; }

 private:
  using Fit = FormMatch::Status;

  struct Call {
    const Marker* marker = nullptr;
    const Tool* tool = nullptr;              // null while the name is yet to come
    size_t begin = 0;                        // in text_
    std::unique_ptr<ArgumentReader> reader;  // null for a call without arguments
    bool awaits_tail = false;
    bool is_announced = false;
  };

  [[nodiscard]] bool adds_text(TokenId token) const {
    if (token >= tokenizer_.vocab_size() || std::ranges::count(plan_->end_tokens, token) > 0) return false;
    return !tokenizer_.is_control(token) || plan_->syntax.uses(tokenizer_.piece(token));
  }

  [[nodiscard]] std::string_view rest() const { return std::string_view(text_).substr(position_); }

  // Each step returns false if it needs more text.
  void advance() {
    while (!has_ended_ && (!call_ ? step_in_text() : call_->awaits_tail ? step_in_tail() : step_in_arguments())) {
    }
    if (call_ && !call_->is_announced) return;
    text_.erase(0, position_);
    no_calls_before_ -= std::min(no_calls_before_, position_);
    position_ = 0;
  }

  bool step_in_text() {
    if (rest().empty()) return false;
    for (const Marker& marker : plan_->syntax.markers) {
      const FormMatch match = match_marker(marker);
      if (match.status == Fit::kPartial && !is_whole_) return false;
      if (match.status != Fit::kFull) continue;
      follow(marker, match);
      position_ += match.num_bytes;
      return true;
    }
    write(text_[position_++]);
    return true;
  }

  [[nodiscard]] FormMatch match_marker(const Marker& marker) const {
    if ((marker.places & static_cast<unsigned>(place_)) == 0) return {};
    if (marker.effect != Marker::Effect::kCall) return match_form(marker.head, rest());
    const bool has_room = plan_->allows_parallel_calls || !has_called_;
    if (!plan_->may_call() || !has_room || position_ < no_calls_before_) return {};
    FormMatch match = match_form(marker.head, rest(), plan_->tools);
    if (marker.body == Marker::Body::kCode && match.status != Fit::kNone) {
      const auto tool = std::ranges::find(plan_->tools, kPythonTool, &Tool::name);
      if (tool == plan_->tools.end()) return {};
      match.tool = &*tool;
    }
    return match;
  }

  void write(char byte) {
    if (place_ != Place::kReasoning) {
      const bool may_open = place_ == Place::kStart && !plan_->syntax.markers.empty();
      writer_.add_answer(byte, /*may_precede_marker=*/may_open || plan_->may_call());
      if (!is_space(byte)) place_ = Place::kAnswer;
    } else if (plan_->extracts_reasoning) {
      writer_.add_reasoning(byte);
    } else {
      writer_.add_verbatim({&byte, 1});
    }
  }

  void follow(const Marker& marker, const FormMatch& match) {
    using Effect = Marker::Effect;
    if (marker.effect == Effect::kCall) {
      call_ = Call{&marker, match.tool, position_, make_argument_reader(marker.body, match.tool)};
      call_->awaits_tail = !call_->reader;
      return;
    }
    if (!plan_->extracts_reasoning && (place_ == Place::kReasoning || marker.effect == Effect::kOpenReasoning)) {
      writer_.add_verbatim(rest().substr(0, match.num_bytes));
    } else {
      writer_.pass_marker();
    }
    if (marker.effect == Effect::kOpenReasoning) place_ = Place::kReasoning;
    if (marker.effect == Effect::kRestart) place_ = Place::kStart;
    if (marker.effect == Effect::kOpenAnswer) place_ = Place::kAnswer;
    has_ended_ = marker.effect == Effect::kEndReply;
  }

  bool step_in_arguments() {
    using Status = ArgumentReader::Status;
    ArgumentReader& reader = *call_->reader;
    if (rest().empty() && !is_whole_) return false;
    const Status at_end = rest().empty() && reader.finish() ? Status::kDone : Status::kFailed;
    const Status status = rest().empty() ? at_end : reader.read(text_[position_]);
    if (status == Status::kFailed) {
      abandon_call();
      return true;
    }
    position_ = std::min(position_ + 1, text_.size());
    call_->awaits_tail = status == Status::kDone;
    // Sampling leaves reasoning free, so there a call counts only once it is complete.
    if (call_->marker->is_enforced && place_ != Place::kReasoning && reader.is_under_way()) pass_call_on();
    return true;
  }

  // Models sometimes end the reply without the last tag.
  bool step_in_tail() {
    const FormMatch match = match_form(call_->marker->tail, rest(), plan_->tools);
    if (match.status == Fit::kPartial && !is_whole_) return false;
    if (match.tool != nullptr) call_->tool = match.tool;
    if (match.status == Fit::kNone || call_->tool == nullptr) {
      abandon_call();
      return true;
    }
    position_ = match.status == Fit::kFull ? position_ + match.num_bytes : text_.size();
    pass_call_on();
    call_.reset();
    return true;
  }

  void pass_call_on() {
    if (!std::exchange(call_->is_announced, true)) writer_.open_call(call_->tool->name);
    has_called_ = true;
    writer_.add_arguments(call_->reader ? call_->reader->take() : "{}");
  }

  // A call that has been passed on cannot be taken back. It stays cut off, and what follows is text.
  void abandon_call() {
    if (!call_->is_announced) {
      no_calls_before_ = std::max(call_->begin + 1, position_ - std::min(position_, kSearchedAgainBytes));
      position_ = call_->begin;
    }
    call_.reset();
  }

  std::shared_ptr<const ReplyPlan> plan_;
  const engine::Tokenizer& tokenizer_;
  engine::TextStream characters_;  // makes the bytes valid UTF-8
  ReplyWriter writer_;
  std::string text_;  // from the first byte that may be needed again
  size_t position_ = 0;
  size_t no_calls_before_ = 0;
  Place place_;
  std::optional<Call> call_;
  bool has_called_ = false;
  bool is_whole_ = false;  // no more text will come
  bool has_ended_ = false;
  int num_reasoning_tokens_ = 0;
};

}  // namespace

std::unique_ptr<ReplyParser> make_reply_splitter(std::shared_ptr<const ReplyPlan> plan,
                                                 const engine::Tokenizer& tokenizer) {
  return std::make_unique<ReplySplitter>(std::move(plan), tokenizer);
}

}  // namespace outrider::server::chat
