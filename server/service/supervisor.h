// The thread that answers signals and keeps systemd informed, from the start of loading to the end of draining.
#pragma once

#include <atomic>
#include <chrono>
#include <string>
#include <thread>

#include "server/service/front.h"
#include "server/service/logging.h"

namespace outrider::server {

class Supervisor {
 public:
  // A stop before the router has its service ends the process at once, since loading cannot be interrupted.
  Supervisor(Front& front, Log& log, std::chrono::seconds drain_time);
  Supervisor(const Supervisor&) = delete;
  Supervisor& operator=(const Supervisor&) = delete;
  ~Supervisor();

  // Call it once the router has its service. Returns the exit status when the last connection has closed; what is left
  // to destroy then has a few seconds, so that an engine that hangs cannot keep the process alive.
  [[nodiscard]] int wait_for_end();

 private:
  void follow_loading();
  void follow_serving();
  void drain();
  void follow_engine();
  void reload();

  Front& front_;
  Health& health_;
  Log& log_;
  const std::chrono::seconds drain_time_;
  std::string status_;  // while all is well
  bool is_stalled_ = false;
  std::atomic<bool> has_loading_failed_ = false;
  std::thread thread_;
};

}  // namespace outrider::server
