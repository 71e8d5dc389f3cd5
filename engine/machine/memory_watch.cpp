#include "engine/machine/memory_watch.h"

#include <chrono>
#include <condition_variable>
#include <mutex>
#include <thread>
#include <utility>

#include "engine/machine/shortage.h"

namespace outrider::engine {

// It polls, since PSI's triggers only report stalls that are under way, and some kernels have none.
struct MemoryWatch::Impl {
  static constexpr std::chrono::milliseconds kInterval{200};

  Impl(const config::MemorySettings& settings, const Pool& pool, std::function<void(bool)> callback)
      : system_root(settings.system_root),
        detector(settings, pool),
        on_change(std::move(callback)),
        thread([this](const std::stop_token& stop) { run(stop); }) {}

  void run(const std::stop_token& stop) {
    std::mutex mutex;
    std::condition_variable_any stopped;
    std::unique_lock lock(mutex);
    while (!stop.stop_requested()) {
      take_reading();
      stopped.wait_for(lock, stop, kInterval, [] { return false; });
    }
  }

  void take_reading() {
    const bool was_short = is_short;
    try {
      is_short = detector.update(read_host_memory(system_root));
    } catch (const std::exception&) {
      return;  // as when descriptors have run out; the next reading may work
    }
    if (is_short != was_short) on_change(is_short);
  }

  std::filesystem::path system_root;
  ShortageDetector detector;
  std::function<void(bool)> on_change;
  bool is_short = false;
  std::jthread thread;  // last, so that it ends first
};

MemoryWatch::MemoryWatch(const config::MemorySettings& settings, const Pool& pool, std::function<void(bool)> on_change)
    : impl_(std::make_unique<Impl>(settings, pool, std::move(on_change))) {}

MemoryWatch::~MemoryWatch() = default;

bool MemoryWatch::has_room_for(size_t num_bytes) const {
  try {
    return impl_->detector.has_room_for(read_host_memory(impl_->system_root), num_bytes);
  } catch (const std::exception&) {
    return true;  // with no reading, the plan is all there is to go by
  }
}

}  // namespace outrider::engine
