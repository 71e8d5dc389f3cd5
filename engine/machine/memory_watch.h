// Notices when other processes eat the host's memory, and when they give it back.
#pragma once

#include <functional>
#include <memory>

#include "config/memory_settings.h"
#include "engine/machine/machine.h"

namespace outrider::engine {

class MemoryWatch {
 public:
  // `pool` is the one that the host's memory is in. `on_change` gets whether memory is now short, on the watch's own
  // thread, and never after the destructor has returned.
  MemoryWatch(const config::MemorySettings& settings, const Pool& pool, std::function<void(bool)> on_change);
  MemoryWatch(const MemoryWatch&) = delete;
  MemoryWatch& operator=(const MemoryWatch&) = delete;
  ~MemoryWatch();

  // Whether the host can give this much more right now without becoming short. It takes a reading of its own.
  [[nodiscard]] bool has_room_for(size_t num_bytes) const;

 private:
  struct Impl;
  std::unique_ptr<Impl> impl_;
};

}  // namespace outrider::engine
