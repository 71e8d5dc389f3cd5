// What other threads share with the step loop: the requests that have come in, and the figures that it has published.
#pragma once

#include <cstdint>
#include <memory>
#include <mutex>
#include <optional>
#include <vector>

#include "engine/scheduler/job.h"

namespace outrider::engine {

class Mailbox {
 public:
  Mailbox(int max_running, int max_queued) : max_running_(max_running), max_queued_(max_queued) {}

  // Once the mailbox is closed, it finishes the job instead. Throws QueueFull.
  void post(std::unique_ptr<Job> job);
  [[nodiscard]] EngineStats stats() const;

  // They count as queued until the next `publish`.
  [[nodiscard]] std::vector<std::unique_ptr<Job>> take_arrivals();
  void publish(const EngineStats& stats, uint64_t num_finished);
  // When the loop last finished a step, or found work after having none; empty while it has none.
  void set_progress_time(std::optional<Clock::time_point> time);
  void close(const Finish& finish);

 private:
  void check_room();

  const int max_running_;
  const int max_queued_;
  mutable std::mutex mutex_;  // guards the rest
  std::vector<std::unique_ptr<Job>> arrivals_;
  EngineStats published_;
  uint64_t num_finished_ = 0;
  uint64_t num_refusals_ = 0;
  std::optional<Clock::time_point> progress_time_;
  std::optional<Finish> closing_;
};

}  // namespace outrider::engine
