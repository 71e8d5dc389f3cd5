// The little of Asio that the server needs, behind plain types, so that only one file pays for compiling it.
#pragma once

#include <chrono>
#include <cstdint>
#include <functional>
#include <memory>

namespace outrider::server::http {

using Task = std::function<void()>;

enum class Readiness : uint8_t { kReadable, kWritable };

// Runs tasks in order on its own threads. With one thread, what they share needs no lock.
class EventLoop {
 public:
  // `name` shows in top and in debuggers, and has at most 15 characters.
  EventLoop(const char* name, unsigned num_threads);
  EventLoop(const EventLoop&) = delete;
  EventLoop& operator=(const EventLoop&) = delete;
  ~EventLoop();

  // Both are safe from any thread.
  void post(Task task);
  void post_after(std::chrono::milliseconds delay, Task task);
  // Returns when the tasks posted so far have run. Delayed ones and waits are dropped.
  void finish();

 private:
  friend class Watch;
  struct Impl;
  std::unique_ptr<Impl> impl_;
};

// Waits for a descriptor, which must outlive it. For use on the thread of a loop that has only one.
class Watch {
 public:
  Watch(EventLoop& loop, int descriptor);
  Watch(const Watch&) = delete;
  Watch& operator=(const Watch&) = delete;
  ~Watch();

  // Runs the task once: when the descriptor is ready or broken, or soon after the watch is destroyed.
  void wait(Readiness readiness, Task task);

 private:
  struct Impl;
  std::unique_ptr<Impl> impl_;
};

}  // namespace outrider::server::http
