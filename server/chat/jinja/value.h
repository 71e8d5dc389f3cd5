// The values of a template, with Python's meaning. All but namespaces are immutable, so copies share their contents.
#pragma once

#include <array>
#include <compare>
#include <concepts>
#include <cstdint>
#include <memory>
#include <optional>
#include <string_view>
#include <utility>
#include <variant>

#include "server/chat/jinja/text.h"

namespace outrider::jinja {

class Value;
class Object;
using List = MeteredVector<Value>;
using Entries = MeteredVector<std::pair<Value, Value>>;  // in order of insertion

// Templates can tell these apart. A generator, which filters such as `map` give, is true even if empty, has no length,
// and can be read once. A view is a dictionary's keys, values or items; a group is a pair from `groupby`.
enum class SequenceKind : uint8_t { kList, kTuple, kGroup, kRange, kView, kGenerator };

class Value {
 public:
  enum class Type : uint8_t { kUndefined, kNone, kBoolean, kInteger, kFloat, kString, kSequence, kDictionary, kObject };

  Value();  // undefined
  Value(const Value& other);
  Value(Value&& other) noexcept;
  Value& operator=(const Value& other);
  Value& operator=(Value&& other) noexcept;
  ~Value();

  template <std::integral T>
  Value(T number) : data_(static_cast<std::conditional_t<std::is_same_v<T, bool>, bool, int64_t>>(number)) {}
  Value(double number);
  // Markup is what the `safe` and `escape` filters give: plain text added to it with + is escaped as HTML.
  Value(Text text, bool is_markup = false);
  Value(List items, SequenceKind kind = SequenceKind::kList);
  Value(Entries entries);  // with distinct keys
  Value(std::shared_ptr<Object> object);

  static Value none();
  static Value string(std::string_view text) { return Text(text); }
  // Undefined, and mentions `name` if it is used.
  static Value missing(const Value& name);

  [[nodiscard]] Type type() const { return static_cast<Type>(data_.index()); }
  [[nodiscard]] bool is(Type other) const { return type() == other; }
  [[nodiscard]] bool is(SequenceKind kind) const;
  [[nodiscard]] bool is_string() const { return is(Type::kString); }
  [[nodiscard]] bool is_markup() const;
  [[nodiscard]] bool is_tuple() const { return is(SequenceKind::kTuple) || is(SequenceKind::kGroup); }
  [[nodiscard]] bool is_indexable_sequence() const {
    return is(SequenceKind::kList) || is_tuple() || is(SequenceKind::kRange);
  }
  // As in Python, booleans count.
  [[nodiscard]] bool is_integral() const { return is(Type::kBoolean) || is(Type::kInteger); }
  [[nodiscard]] bool is_number() const { return is_integral() || is(Type::kFloat); }
  [[nodiscard]] bool is_true() const;
  [[nodiscard]] std::string_view type_name() const;

  // These throw RenderError for a value of another type.
  [[nodiscard]] int64_t integer() const;
  [[nodiscard]] double number() const;
  [[nodiscard]] const Text& text() const;
  [[nodiscard]] std::string_view view() const { return text().view(); }
  [[nodiscard]] const List& items() const;
  [[nodiscard]] const Entries& entries() const;
  [[nodiscard]] Object& object() const;
  [[nodiscard]] size_t length() const;
  // A sequence of what a loop over this would see. It uses a generator up, as far as `max_items`.
  [[nodiscard]] Value iterated(size_t max_items = SIZE_MAX) const;

  void require_defined() const;
  [[noreturn]] void throw_expected(std::string_view expected) const;

  // Python's `is`. Equal numbers of one type count as the same.
  [[nodiscard]] bool is_same(const Value& other) const;
  // How deep containers nest here. It is limited, because comparing, printing and destroying all recurse.
  [[nodiscard]] int depth() const;

 private:
  struct Undefined {
    std::shared_ptr<const Text> name;
  };
  struct String {
    std::shared_ptr<const Text> text;
    bool is_markup;
  };
  struct Sequence;
  struct Dictionary;

  std::variant<Undefined, std::monostate, bool, int64_t, double, String, std::shared_ptr<Sequence>,
               std::shared_ptr<Dictionary>, std::shared_ptr<Object>>
      data_;
};

[[nodiscard]] bool operator==(const Value& a, const Value& b);
// Throws RenderError for values that Python cannot order.
[[nodiscard]] std::partial_ordering compare(const Value& a, const Value& b);

[[nodiscard]] const Value* find_entry(const Entries& entries, const Value& key);
void set_entry(Entries& entries, const Value& key, Value value);
[[nodiscard]] Value make_pair(Value first, Value second, SequenceKind kind = SequenceKind::kTuple);

struct Arguments {
  List positional;
  Entries keywords;

  // The argument for each parameter, where given. The first `num_required` must be, and no others may be.
  template <size_t N>
  [[nodiscard]] std::array<std::optional<Value>, N> bind(const char* const (&names)[N], size_t num_required = 0) const {
    std::array<std::optional<Value>, N> values;
    bind(names, num_required, values);
    return values;
  }
  [[nodiscard]] Value only(const char* name) const { return *bind({name}, 1)[0]; }
  void expect_none() const { bind({}, 0, {}); }

 private:
  void bind(std::span<const char* const> names, size_t num_required, std::span<std::optional<Value>> values) const;
};

// Whether an optional argument was given and is not none; whether it was given and is true.
[[nodiscard]] inline bool is_given(const std::optional<Value>& value) {
  return value && !value->is(Value::Type::kNone);
}
[[nodiscard]] inline bool is_true(const std::optional<Value>& value) { return value && value->is_true(); }

// Functions, macros, namespaces and `loop`.
class Object {
 public:
  // `held` is the value that the object keeps alive, if it does.
  explicit Object(std::string_view type_name, const Value& held = {});
  Object(const Object&) = delete;
  Object& operator=(const Object&) = delete;
  virtual ~Object() = default;

  [[nodiscard]] std::string_view type_name() const { return type_name_; }
  [[nodiscard]] int depth() const { return depth_; }
  // `self` holds this object.
  [[nodiscard]] virtual Value attribute(const Value& self, const Value& name);
  [[nodiscard]] virtual bool is_callable() const { return false; }
  virtual Value call(const Arguments& arguments);

 private:
  std::string_view type_name_;
  int depth_;
};

// A function, or a method with the value that it belongs to.
using Builtin = Value (*)(const Value& self, const Arguments& arguments);
[[nodiscard]] Value make_function(Builtin function, const Value& self = {});

inline constexpr int kMaxValueDepth = 256;

}  // namespace outrider::jinja
