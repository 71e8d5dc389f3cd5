// Limits on what one rendering may use. Templates come with model files and messages from clients; neither is trusted.
#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <stdexcept>
#include <string>
#include <vector>

namespace outrider::jinja {

// A fault while rendering. The interpreter adds the line.
class RenderError : public std::runtime_error {
 public:
  using std::runtime_error::runtime_error;
};

class LimitError : public RenderError {
 public:
  using RenderError::RenderError;
};

struct Limits {
  // A step is about the work of evaluating one node. Some templates take time quadratic in the number of messages.
  uint64_t num_steps = 100'000'000;
  size_t memory_bytes = size_t{512} << 20U;
  size_t output_bytes = size_t{64} << 20U;
  int depth = 1500;  // of statements, expressions and calls, together
};

// While one exists, its thread's work and memory are charged to it. It is ambient so that no operation on a value can
// allocate without being charged.
class Budget {
 public:
  explicit Budget(const Limits& limits) : limits_(limits) { current = this; }
  Budget(const Budget&) = delete;
  Budget& operator=(const Budget&) = delete;
  ~Budget() { current = nullptr; }

  static void spend(uint64_t num_steps) {
    if (current != nullptr && (current->num_steps_ += num_steps) > current->limits_.num_steps) {
      throw LimitError("the template takes too many steps");
    }
  }
  // For copying, comparing or searching.
  static void spend_on_bytes(size_t num_bytes) { spend(1 + num_bytes / 64); }
  // For work that looks at each character.
  static void spend_on_characters(size_t num_bytes) { spend(1 + 2 * num_bytes); }

  static void allocate(size_t num_bytes) {
    if (current == nullptr) return;
    if (num_bytes > current->limits_.memory_bytes - current->memory_bytes_) {
      throw LimitError("the template takes too much memory");
    }
    spend_on_bytes(num_bytes);
    current->memory_bytes_ += num_bytes;
  }
  static void release(size_t num_bytes) {
    if (current != nullptr) current->memory_bytes_ -= num_bytes;
  }

  // One level of recursion.
  class Level {
   public:
    Level() {
      spend(1);
      if (current == nullptr) return;
      if (current->depth_ == current->limits_.depth) throw RenderError("the template recurses too deeply");
      ++current->depth_;
    }
    Level(const Level&) = delete;
    Level& operator=(const Level&) = delete;
    ~Level() {
      if (current != nullptr) --current->depth_;
    }
  };

 private:
  static inline thread_local Budget* current = nullptr;

  Limits limits_;
  uint64_t num_steps_ = 0;
  size_t memory_bytes_ = 0;
  int depth_ = 0;
};

// An allocator that charges the budget. What it allocates under a budget is freed under the same one.
template <typename T>
struct Metered {
  using value_type = T;

  Metered() = default;
  template <typename Other>
  Metered(const Metered<Other>& /*other*/) {}

  T* allocate(size_t count) {
    Budget::allocate(count * sizeof(T));
    return std::allocator<T>().allocate(count);
  }
  void deallocate(T* pointer, size_t count) {
    Budget::release(count * sizeof(T));
    std::allocator<T>().deallocate(pointer, count);
  }
  friend bool operator==(const Metered& /*a*/, const Metered& /*b*/) { return true; }
};

template <typename T>
using MeteredVector = std::vector<T, Metered<T>>;

template <typename T, typename... Parameters>
std::shared_ptr<T> make_metered(Parameters&&... parameters) {
  return std::allocate_shared<T>(Metered<T>(), std::forward<Parameters>(parameters)...);
}

}  // namespace outrider::jinja
