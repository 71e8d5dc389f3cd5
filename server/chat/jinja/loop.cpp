#include "server/chat/jinja/loop.h"

#include "server/chat/jinja/printing.h"

namespace outrider::jinja {

Loop::Loop(const Value& candidates, std::weak_ptr<const Hooks> hooks, int nesting)
    : Object("loop", candidates), candidates_(candidates), hooks_(std::move(hooks)), nesting_(nesting) {}

bool Loop::has_item(size_t index) {
  const std::shared_ptr<const Hooks> hooks = hooks_.lock();
  while (items_.size() <= index && num_examined_ < candidates_.items().size()) {
    Budget::spend(1);
    const Value& candidate = candidates_.items()[num_examined_++];
    if (!hooks || !hooks->admits || hooks->admits(candidate)) items_.push_back(candidate);
  }
  return index < items_.size();
}

size_t Loop::length() {
  has_item(SIZE_MAX);
  return items_.size();
}

std::optional<Value> Loop::advance() {
  return has_item(num_started_) ? std::optional(items_[num_started_++]) : std::nullopt;
}

Value Loop::attribute(const Value& self, const Value& name) {
  const std::string_view word = name.view();
  if (word == "index") return num_started_;
  if (word == "index0") return num_started_ - 1;
  if (word == "first") return num_started_ == 1;
  if (word == "last") return !has_item(num_started_);
  if (word == "length") return length();
  if (word == "revindex") return length() - num_started_ + 1;
  if (word == "revindex0") return length() - num_started_;
  if (word == "previtem" && num_started_ > 1) return items_[num_started_ - 2];
  if (word == "nextitem" && has_item(num_started_)) return items_[num_started_];
  if (word == "depth") return nesting_ + 1;
  if (word == "depth0") return nesting_;
  if (word == "cycle") return make_function(cycle, self);
  if (word == "changed") return make_function(changed, self);
  return Value::missing(name);
}

Value Loop::call(const Arguments& arguments) {
  const std::shared_ptr<const Hooks> hooks = hooks_.lock();
  if (!hooks || !hooks->recurse) throw RenderError("only a running loop marked 'recursive' can be called");
  return hooks->recurse(arguments.only("iterable"));
}

Value Loop::cycle(const Value& self, const Arguments& arguments) {
  if (arguments.positional.empty()) throw RenderError("there is nothing to cycle through");
  return arguments.positional[(static_cast<Loop&>(self.object()).num_started_ - 1) % arguments.positional.size()];
}

Value Loop::changed(const Value& self, const Arguments& arguments) {
  Text seen;
  append_repr(seen, arguments.positional);
  return std::exchange(static_cast<Loop&>(self.object()).last_seen_, seen).view() != seen.view();
}

}  // namespace outrider::jinja
