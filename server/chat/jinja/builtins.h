// What templates can use by name: filters, tests, methods and global functions.
#pragma once

#include <optional>
#include <span>
#include <string_view>

#include "server/chat/jinja/strings.h"
#include "server/chat/jinja/value.h"

namespace outrider::jinja {

struct NamedBuiltin {
  std::string_view name;
  Builtin function;
};

// Null if there is none of that name.
[[nodiscard]] Builtin find_builtin(std::span<const NamedBuiltin> table, std::string_view name);
[[nodiscard]] Builtin find_filter(std::string_view name);
[[nodiscard]] Builtin find_sequence_filter(std::string_view name);  // the part of find_filter's that reads sequences
[[nodiscard]] Builtin find_rare_filter(std::string_view name);      // and the part for web pages and reports
[[nodiscard]] Builtin find_test(std::string_view name);
[[nodiscard]] Builtin find_string_method(std::string_view name);

// Both throw RenderError for an unknown name.
[[nodiscard]] Value apply_filter(std::string_view name, const Value& subject, const Arguments& arguments);
[[nodiscard]] bool apply_test(std::string_view name, const Value& subject, const Arguments& arguments);

// Python's getattr: a method, or an attribute of an object. Never an item.
[[nodiscard]] std::optional<Value> find_attribute(const Value& value, const Value& name);

// Shared by filters and the methods of the same meaning.
[[nodiscard]] Value join(const List& items, const Text& separator);
[[nodiscard]] Value strip(const Value& string, const Arguments& arguments, Sides sides);
[[nodiscard]] Value replace(const Value& string, const Value& old_part, const Value& new_part,
                            const std::optional<Value>& count);
[[nodiscard]] List item_pairs(const Value& dictionary);

// The one mutable value.
class Namespace : public Object {
 public:
  Namespace() : Object("namespace") {}
  [[nodiscard]] Value attribute(const Value& self, const Value& name) override;

  Entries attributes;
};

// The global functions of one rendering. It also owns the namespaces that they make, and empties them when destroyed:
// they can form cycles, which would leak, and chains too long to destroy by recursion.
class Globals {
 public:
  Globals();
  Globals(const Globals&) = delete;
  Globals& operator=(const Globals&) = delete;
  ~Globals();

  [[nodiscard]] const Entries& functions() const { return functions_; }

 private:
  MeteredVector<std::shared_ptr<Namespace>> namespaces_;
  Entries functions_;
};

}  // namespace outrider::jinja
