// The variables of one block. A loop's body has a new scope on each pass, so its assignments do not last.
#pragma once

#include <memory>

#include "server/chat/jinja/value.h"

namespace outrider::jinja {

class Scope {
 public:
  explicit Scope(const Scope* parent, Entries variables = {}) : parent_(parent), variables_(std::move(variables)) {}
  Scope(const Scope&) = delete;
  Scope& operator=(const Scope&) = delete;

  void set(const Value& name, Value value) { set_entry(variables_, name, std::move(value)); }

  [[nodiscard]] Value get(const Value& name) const {
    // Not find_entry, which would charge a step for each name passed.
    const std::string_view sought = name.view();
    for (const Scope* scope = this; scope != nullptr; scope = scope->parent_) {
      Budget::spend(scope->variables_.size() * (1 + sought.size() / 64) / 8);
      for (const auto& [other, value] : scope->variables_) {
        if (other.view() == sought) return value;
      }
    }
    return Value::missing(name);
  }

  // For a macro, which a namespace can carry out of the block that defined it.
  [[nodiscard]] std::weak_ptr<const Scope> watch() {
    if (!self_) self_.reset(this, [](const Scope* /*unowned*/) {});
    return self_;
  }

 private:
  const Scope* parent_;
  Entries variables_;
  std::shared_ptr<const Scope> self_;
};

}  // namespace outrider::jinja
