// The `loop` variable.
#pragma once

#include <functional>

#include "server/chat/jinja/value.h"

namespace outrider::jinja {

class Loop : public Object {
 public:
  // Each may be empty. They belong to the running statement; a `loop` that outlives it goes without them.
  struct Hooks {
    // Asked as late as possible, since the loop's body may change the answer.
    std::function<bool(const Value& item)> admits;
    std::function<Value(const Value& items)> recurse;
  };

  // `candidates` is a sequence. `nesting` counts the recursive calls around this loop.
  Loop(const Value& candidates, std::weak_ptr<const Hooks> hooks, int nesting);

  // Moves to the next item, if there is one.
  std::optional<Value> advance();

  [[nodiscard]] Value attribute(const Value& self, const Value& name) override;
  [[nodiscard]] bool is_callable() const override { return true; }
  Value call(const Arguments& arguments) override;

 private:
  static Value cycle(const Value& self, const Arguments& arguments);
  static Value changed(const Value& self, const Arguments& arguments);
  bool has_item(size_t index);
  size_t length();

  Value candidates_;
  std::weak_ptr<const Hooks> hooks_;
  int nesting_;
  size_t num_examined_ = 0;
  List items_;
  size_t num_started_ = 0;
  Text last_seen_;  // by `changed`; printed, so that it cannot hold the loop itself
};

}  // namespace outrider::jinja
