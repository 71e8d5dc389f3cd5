// One request's life in the engine: its sequence, its text, its clocks and its reader.
#pragma once

#include <chrono>
#include <limits>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "engine/context_shift.h"
#include "engine/encoder/pooler.h"
#include "engine/sampling/token_filter.h"
#include "engine/scheduler/channel.h"
#include "engine/scheduler/sequence.h"
#include "engine/slots.h"
#include "engine/text/text_stream.h"
#include "engine/text/tokenizer.h"

namespace outrider::engine {

using Clock = std::chrono::steady_clock;

inline double seconds_between(Clock::time_point begin, Clock::time_point end) {
  return std::chrono::duration<double>(end - begin).count();
}

// What requests are checked against and decoded with.
struct JobContext {
  const Tokenizer& tokenizer;
  std::span<const TokenId> suppressed_tokens;
  int context_tokens = 0;
  int max_queued = std::numeric_limits<int>::max();  // as in the settings
  size_t num_adapters = 0;
  Pooler* pooler = nullptr;  // null where a drafter overwrites the hidden rows
};

class Job {
 public:
  // Throws RequestError. This is the slow part, for the submitter's thread.
  Job(Request request, const JobContext& context, std::shared_ptr<Channel> channel);

  [[nodiscard]] Sequence& sequence() { return sequence_; }
  [[nodiscard]] const std::shared_ptr<Channel>& channel() const { return channel_; }
  // Null without a constraint.
  [[nodiscard]] TokenFilter* filter() { return filter_ ? &*filter_ : nullptr; }

  [[nodiscard]] const Sequence& sequence() const { return sequence_; }
  [[nodiscard]] const Request& options() const { return *options_; }
  // As in Request, until the slot table settles it.
  [[nodiscard]] int slot_id() const { return slot_id_; }
  void set_slot_id(int slot_id) { slot_id_ = slot_id; }
  [[nodiscard]] SlotTask task() const;
  // Those that have had state, whether or not it has been kept.
  [[nodiscard]] std::span<const TokenId> computed_tokens() const;

  void note_launch(Clock::time_point now);
  // How many of the prompt's tokens before `end_position` have now been computed for the first time.
  [[nodiscard]] int note_computed(int end_position);
  [[nodiscard]] TokenEvent accept(kernels::SampleResult result, Clock::time_point now);
  void note_drafts(int num_drafts, int num_accepted);
  // Takes one of its runs into its embedding, if it asked for one.
  void pool(Pooler& pooler, const kernels::Run& run, int first_row);
  [[nodiscard]] std::vector<float> take_embedding() { return std::move(embedding_); }

  // Why it ends here, if it does. Its prompt has been computed.
  [[nodiscard]] std::optional<FinishReason> finish_reason() const;
  // Whether it may go on rather than end with a full context.
  [[nodiscard]] bool can_shift() const { return shift_ && num_generated() < kMaxShiftedReplyTokens; }
  // Drops tokens, and makes the rest the sequence's prompt. The scheduler must not have it meanwhile.
  void shift();
  [[nodiscard]] Finish finish(FinishReason reason, Clock::time_point now, const std::string& error = {});

 private:
  [[nodiscard]] int num_generated() const;
  [[nodiscard]] std::string detail(FinishReason reason, const std::string& error) const;

  const Tokenizer& tokenizer_;
  std::vector<TokenId> end_tokens_;
  Sequence sequence_;
  std::optional<TokenFilter> filter_;
  std::shared_ptr<const Request> options_;
  int max_new_tokens_;
  int slot_id_;
  int num_prompt_tokens_;  // of the request; after a shift, the sequence has another prompt
  std::optional<ContextShift> shift_;
  int num_discarded_tokens_ = 0;
  TextStream text_;
  std::shared_ptr<Channel> channel_;
  int num_prompt_tokens_computed_ = 0;
  int num_drafts_ = 0;
  int num_accepted_drafts_ = 0;
  bool has_end_token_ = false;
  bool has_new_line_ = false;
  Clock::time_point submit_time_ = Clock::now();
  std::optional<Clock::time_point> launch_time_;
  std::optional<Clock::time_point> first_token_time_;
  std::optional<config::Pooling> pooling_;
  std::vector<float> embedding_;
};

}  // namespace outrider::engine
