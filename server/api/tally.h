// Sees that the metrics count each part of a request once, however it ends: each choice, input or question.
#pragma once

#include <chrono>
#include <cstddef>
#include <optional>

#include "engine/request.h"
#include "server/monitor/recorder.h"

namespace outrider::server::api {

class Tally {
 public:
  Tally(monitor::Recorder& recorder, std::chrono::steady_clock::time_point arrival)
      : recorder_(recorder), arrival_(arrival) {}
  Tally(const Tally&) = delete;
  Tally& operator=(const Tally&) = delete;
  // The parts that are left share the request's failure, or else were abandoned.
  ~Tally();

  // Once the engine has taken the request, since one that is refused has no outcome.
  void open(size_t num_parts) { num_open_parts_ = num_parts; }
  // Throws ApiError if the engine failed, or stopped.
  void check(const engine::Finish& finish);
  // The same, and otherwise counts a part.
  void count(const engine::Finish& finish);
  // The server ends the request, and not its client. The first reason stands.
  void note_failure(engine::FinishReason reason = engine::FinishReason::kError);

  [[nodiscard]] double seconds_since_arrival() const;
  // For the log.
  [[nodiscard]] const char* outcome() const;

 private:
  monitor::Recorder& recorder_;
  std::chrono::steady_clock::time_point arrival_;
  size_t num_open_parts_ = 0;
  std::optional<engine::FinishReason> failure_;
};

}  // namespace outrider::server::api
