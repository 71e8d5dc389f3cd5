// What other threads share with the step loop: the requests that have come in, and the figures that it has published.
#pragma once

#include <cstdint>
#include <memory>
#include <mutex>
#include <optional>
#include <vector>

#include "engine/scheduler/job.h"

namespace outrider::engine {

// Waiting prompts take host memory, which the plan allows for up to this many tokens.
constexpr int64_t max_queued_tokens(int context_tokens) { return (int64_t{1} << 21U) + 2 * int64_t{context_tokens}; }

class Mailbox {
 public:
  Mailbox(int max_running, int max_queued, int context_tokens)
      : max_running_(max_running), max_queued_(max_queued), max_queued_tokens_(max_queued_tokens(context_tokens)) {}

  // Once the mailbox is closed, it finishes the job instead. Throws QueueFull.
  void post(std::unique_ptr<Job> job);
  [[nodiscard]] EngineStats stats() const;

  // They count as queued until the next `publish`.
  [[nodiscard]] std::vector<std::unique_ptr<Job>> take_arrivals();
  void publish(const EngineStats& stats, uint64_t num_finished, int64_t num_waiting_tokens);
  // A stall is timed from the last progress, or from when there came to be work. A job that is posted is work at once,
  // so that it shows a loop that hangs in anything else.
  void note_work();
  void note_progress(bool has_more_work);
  void close(const Finish& finish);

 private:
  void check_room(int num_prompt_tokens);

  const int max_running_;
  const int max_queued_;
  const int64_t max_queued_tokens_;
  mutable std::mutex mutex_;  // guards the rest
  std::vector<std::unique_ptr<Job>> arrivals_;
  EngineStats published_;
  int64_t num_arrived_tokens_ = 0;
  int64_t num_waiting_tokens_ = 0;  // of those that have been taken
  uint64_t num_finished_ = 0;
  uint64_t num_refusals_ = 0;
  std::optional<Clock::time_point> progress_time_;  // empty while there is no work
  std::optional<Finish> closing_;
};

}  // namespace outrider::engine
