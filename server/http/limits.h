// What clients may take of the server.
#pragma once

#include <algorithm>
#include <atomic>
#include <chrono>
#include <cstddef>
#include <utility>

namespace outrider::server::http {

struct Limits {
  using Time = std::chrono::milliseconds;

  size_t header_bytes = size_t{64} << 10U;
  size_t body_bytes = size_t{32} << 20U;
  size_t all_bodies_bytes = size_t{256} << 20U;  // of those that are arriving, or waiting for a worker, or with one
  int num_connections = 8192;
  Time idle_time = std::chrono::seconds(120);       // until a request's header is complete
  Time transfer_time = std::chrono::seconds(3600);  // to read a body, or for a write to be taken
  // Replaces the times for reading while connections or the memory for bodies run short, so that clients who sit on
  // them give way to those who would use them.
  Time crowded_time = std::chrono::seconds(10);
  Time heartbeat_time = std::chrono::seconds(30);  // of silence, after which a stream gets a comment

  // Taken past the limit, for one request each: to answer a probe or a scrape, or to tell a client why it is refused.
  [[nodiscard]] int num_spare_connections() const { return std::max(8, num_connections / 16); }
};

// A share of a total that many threads add to, given back on destruction.
class Share {
 public:
  Share() = default;
  explicit Share(std::atomic<size_t>& total, size_t amount = 0) : total_(&total), amount_(amount) { total += amount; }
  Share(Share&& other) noexcept : total_(other.total_), amount_(std::exchange(other.amount_, 0)) {}
  Share& operator=(Share other) noexcept {
    std::swap(total_, other.total_);
    std::swap(amount_, other.amount_);
    return *this;
  }
  ~Share() {
    if (amount_ > 0) *total_ -= amount_;
  }

  [[nodiscard]] size_t amount() const { return amount_; }

  // Refuses to take the total past `limit`.
  [[nodiscard]] bool grow_to(size_t amount, size_t limit) {
    if (amount <= amount_) return true;
    size_t before = *total_;
    do {
      if (before + (amount - amount_) > limit) return false;
    } while (!total_->compare_exchange_weak(before, before + (amount - amount_)));
    amount_ = amount;
    return true;
  }

 private:
  std::atomic<size_t>* total_ = nullptr;
  size_t amount_ = 0;
};

}  // namespace outrider::server::http
