// The two ends of a request: the engine's thread writes, and any other thread reads.
#pragma once

#include <atomic>
#include <chrono>
#include <condition_variable>
#include <cstddef>
#include <functional>
#include <memory>
#include <mutex>
#include <optional>

#include "engine/engine.h"

namespace outrider::engine {

// A sequence pauses with this many tokens untaken. Steps already queued may add to them.
inline constexpr size_t kMaxUntakenTokens = 256;

// Tells the engine's thread that there is news: a request, a cancellation or a reader that has caught up.
class Doorbell {
 public:
  void ring();
  // Ends the next wait by then. For the thread that waits.
  void ring_after(std::chrono::milliseconds delay) { patience_ = delay; }
  // Whether it has rung since the last answer.
  [[nodiscard]] bool answer() { return is_rung_.exchange(false); }
  void wait();

 private:
  std::atomic<bool> is_rung_ = false;
  std::mutex mutex_;
  std::condition_variable bell_;
  std::optional<std::chrono::milliseconds> patience_;
};

class Channel {
 public:
  Channel(std::shared_ptr<Doorbell> doorbell, std::function<void()> on_output);

  void write(Output output);
  [[nodiscard]] bool is_full() const { return is_full_; }
  [[nodiscard]] bool is_closed() const { return is_closed_; }
  [[nodiscard]] bool is_stopped() const { return is_stopped_; }

  [[nodiscard]] Output take();
  void stop();
  // Once it returns, on_output is not called again.
  void close();

 private:
  std::shared_ptr<Doorbell> doorbell_;
  std::mutex output_mutex_;
  Output output_;
  std::atomic<bool> is_full_ = false;
  std::atomic<bool> is_closed_ = false;
  std::atomic<bool> is_stopped_ = false;
  // Recursive, and the callback shared, because the callback may drop the last owner of the Generation.
  std::recursive_mutex callback_mutex_;
  std::shared_ptr<const std::function<void()>> on_output_;
};

// The reader's end. It may outlive the engine.
std::unique_ptr<Generation> make_generation(std::shared_ptr<Channel> channel);

}  // namespace outrider::engine
