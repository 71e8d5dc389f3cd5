#pragma once

#include <algorithm>
#include <list>
#include <memory>
#include <mutex>
#include <string>
#include <utility>

#include "engine/grammar/network.h"

namespace outrider::engine::grammar {

// The networks that were used last. An agent sends the same tools with every turn.
class RecentNetworks {
 public:
  static constexpr size_t kMaxBytes = size_t{32} << 20U;  // the memory plan allows for this much

  std::shared_ptr<const Network> find(const std::string& key) {
    const std::lock_guard lock(mutex_);
    const auto found =
        std::find_if(entries_.begin(), entries_.end(), [&](const Entry& entry) { return entry.key == key; });
    if (found == entries_.end()) return nullptr;
    entries_.splice(entries_.begin(), entries_, found);
    return found->network;
  }

  void add(std::string key, std::shared_ptr<const Network> network, size_t num_network_bytes) {
    const std::lock_guard lock(mutex_);
    const size_t num_bytes = key.capacity() + num_network_bytes;
    if (num_bytes > kMaxBytes) return;  // it would push out all the others, and then itself
    entries_.push_front({std::move(key), std::move(network), num_bytes});
    num_bytes_ += num_bytes;
    for (; entries_.size() > kMaxEntries || num_bytes_ > kMaxBytes; entries_.pop_back()) {
      num_bytes_ -= entries_.back().num_bytes;
    }
  }

 private:
  static constexpr size_t kMaxEntries = 128;

  struct Entry {
    std::string key;
    std::shared_ptr<const Network> network;
    size_t num_bytes;
  };

  std::mutex mutex_;
  std::list<Entry> entries_;  // the newest first
  size_t num_bytes_ = 0;
};

}  // namespace outrider::engine::grammar
