// What the routes measure about requests, for /metrics.
#pragma once

#include <memory>
#include <string_view>

#include "engine/request.h"

namespace outrider::server::monitor {

struct RequestTotals;

// Safe to use from many threads, and cheap enough for every token.
class Recorder {
 public:
  Recorder();
  Recorder(const Recorder&) = delete;
  Recorder& operator=(const Recorder&) = delete;
  ~Recorder();

  // Each is for one choice, with seconds counted from the request's arrival, or from the tokens before.
  void note_first_token(double seconds);
  void note_later_tokens(int num_tokens, double seconds);
  void note_finish(const engine::Finish& finish, double seconds);
  // Its client went away before it finished.
  void note_abandoned();

  // `route` is a path from the table of routes or "other", never a client's text.
  void note_response(std::string_view route, int status);

  [[nodiscard]] RequestTotals totals() const;

 private:
  struct Impl;
  std::unique_ptr<Impl> impl_;
};

}  // namespace outrider::server::monitor
