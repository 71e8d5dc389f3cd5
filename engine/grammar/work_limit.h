// What keeps a huge or intricate grammar from holding a thread.
#pragma once

#include <cstddef>
#include <stdexcept>

#include "engine/grammar/compiler.h"

namespace outrider::engine::grammar {

// One schema keyword is malformed or beyond us. Its reader adds the place, or leaves the keyword out.
class Unenforceable : public std::runtime_error {
 public:
  using std::runtime_error::runtime_error;
};

// Counts steps rather than time, so that a grammar is refused on every machine or on none.
class WorkLimit {
 public:
  void spend(size_t num_steps) {
    num_steps_ += num_steps;
    if (num_steps_ > kMaxSteps) throw GrammarError("the grammar or schema is too complex to compile");
  }

 private:
  static constexpr size_t kMaxSteps = 10'000'000;

  size_t num_steps_ = 0;
};

}  // namespace outrider::engine::grammar
