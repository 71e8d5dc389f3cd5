#include "server/chat/jinja/value.h"

#include <algorithm>

#include "server/chat/jinja/strings.h"

namespace outrider::jinja {
namespace {

using Type = Value::Type;

int depth_around(int inner_depth) {
  if (inner_depth >= kMaxValueDepth) throw RenderError("a value nests too deeply");
  return inner_depth + 1;
}

bool are_like_sequences(const Value& a, const Value& b) {
  const auto both = [&](SequenceKind kind) { return a.is(kind) && b.is(kind); };
  return both(SequenceKind::kList) || both(SequenceKind::kRange) || both(SequenceKind::kView) ||
         (a.is_tuple() && b.is_tuple());
}

class Function : public Object {
 public:
  Function(Builtin function, const Value& self) : Object("function", self), function_(function), self_(self) {}

  [[nodiscard]] bool is_callable() const override { return true; }
  Value call(const Arguments& arguments) override { return function_(self_, arguments); }

 private:
  Builtin function_;
  Value self_;
};

}  // namespace

struct Value::Sequence {
  List items;
  SequenceKind kind;
  int depth;
  size_t num_read = 0;  // of a generator
};

struct Value::Dictionary {
  Entries entries;
  int depth;
};

// Out of line, since the variant's code is long.
Value::Value() = default;
Value::Value(const Value& other) = default;
Value::Value(Value&& other) noexcept = default;
Value& Value::operator=(const Value& other) { return *this = Value(other); }  // `other` may lie within this value
Value& Value::operator=(Value&& other) noexcept = default;
Value::~Value() = default;

Value::Value(double number) : data_(number) {}
Value::Value(Text text, bool is_markup) : data_(String{make_metered<Text>(std::move(text)), is_markup}) {}
Value::Value(std::shared_ptr<Object> object) : data_(std::move(object)) {}

Value::Value(List items, SequenceKind kind) {
  int inner_depth = 0;
  for (const Value& item : items) inner_depth = std::max(inner_depth, item.depth());
  data_ = make_metered<Sequence>(Sequence{std::move(items), kind, depth_around(inner_depth)});
}

Value::Value(Entries entries) {
  int inner_depth = 0;
  for (const auto& [key, value] : entries) inner_depth = std::max({inner_depth, key.depth(), value.depth()});
  data_ = make_metered<Dictionary>(Dictionary{std::move(entries), depth_around(inner_depth)});
}

Value Value::none() {
  Value value;
  value.data_ = std::monostate();
  return value;
}

Value Value::missing(const Value& name) {
  Value value;
  if (name.is_string()) value.data_ = Undefined{std::get<String>(name.data_).text};
  return value;
}

bool Value::is(SequenceKind kind) const {
  return is(Type::kSequence) && std::get<std::shared_ptr<Sequence>>(data_)->kind == kind;
}

bool Value::is_markup() const { return is_string() && std::get<String>(data_).is_markup; }

bool Value::is_true() const {
  if (is_number()) return number() != 0;
  if (is_string()) return !text().empty();
  return is(Type::kObject) || is(SequenceKind::kGenerator) || (!is(Type::kNone) && length() > 0);
}

std::string_view Value::type_name() const {
  constexpr std::array kNames = {"Undefined", "NoneType", "bool", "int", "float", "str", "", "dict"};
  constexpr std::array kSequenceNames = {"list", "tuple", "tuple", "range", "dict view", "generator"};
  if (is(Type::kObject)) return object().type_name();
  if (is(Type::kSequence)) return kSequenceNames[static_cast<size_t>(std::get<std::shared_ptr<Sequence>>(data_)->kind)];
  return kNames[data_.index()];
}

int64_t Value::integer() const {
  if (!is_integral()) throw_expected("an integer");
  return is(Type::kBoolean) ? int64_t{std::get<bool>(data_)} : std::get<int64_t>(data_);
}

double Value::number() const {
  if (!is_number()) throw_expected("a number");
  return is(Type::kFloat) ? std::get<double>(data_) : static_cast<double>(integer());
}

const Text& Value::text() const {
  if (!is_string()) throw_expected("a string");
  return *std::get<String>(data_).text;
}

const List& Value::items() const {
  if (!is(Type::kSequence)) throw_expected("a list");
  return std::get<std::shared_ptr<Sequence>>(data_)->items;
}

const Entries& Value::entries() const {
  if (!is(Type::kDictionary)) throw_expected("a mapping");
  return std::get<std::shared_ptr<Dictionary>>(data_)->entries;
}

Object& Value::object() const {
  if (!is(Type::kObject)) throw_expected("a function");
  return *std::get<std::shared_ptr<Object>>(data_);
}

size_t Value::length() const {
  if (is(Type::kUndefined)) return 0;
  if (is_string()) return count_characters(view());
  if (is(Type::kDictionary)) return entries().size();
  if (!is(Type::kSequence) || is(SequenceKind::kGenerator)) throw_expected("something with a length");
  return items().size();
}

Value Value::iterated(size_t max_items) const {
  List result;
  if (is(SequenceKind::kGenerator)) {
    Sequence& generator = *std::get<std::shared_ptr<Sequence>>(data_);
    while (generator.num_read < generator.items.size() && result.size() < max_items) {
      result.push_back(generator.items[generator.num_read++]);
    }
  } else if (is(Type::kSequence)) {
    return *this;
  } else if (is_string()) {
    for_each_character(view(), [&](char32_t, size_t begin, size_t end) {
      if (result.size() < max_items) result.emplace_back(text().part(begin, end));
    });
  } else if (is(Type::kDictionary)) {
    for (const auto& entry : entries()) result.push_back(entry.first);
  } else if (!is(Type::kUndefined)) {
    throw_expected("something iterable");
  }
  return result;
}

void Value::require_defined() const {
  if (!is(Type::kUndefined)) return;
  const auto& name = std::get<Undefined>(data_).name;
  if (!name) throw RenderError("a value is undefined");
  throw RenderError("'" + std::string(name->view().substr(0, position_of_character(name->view(), 80))) +
                    "' is undefined");
}

void Value::throw_expected(std::string_view expected) const {
  require_defined();
  throw RenderError("expected " + std::string(expected) + ", not " + std::string(type_name()));
}

bool Value::is_same(const Value& other) const {
  if (type() != other.type() || is(Type::kUndefined)) return false;
  if (is_string()) return &text() == &other.text();
  if (is(Type::kSequence)) return &items() == &other.items();
  if (is(Type::kDictionary)) return &entries() == &other.entries();
  if (is(Type::kObject)) return &object() == &other.object();
  return is(Type::kNone) || compare(*this, other) == 0;
}

int Value::depth() const {
  if (is(Type::kSequence)) return std::get<std::shared_ptr<Sequence>>(data_)->depth;
  if (is(Type::kDictionary)) return std::get<std::shared_ptr<Dictionary>>(data_)->depth;
  return is(Type::kObject) ? object().depth() : 0;
}

bool operator==(const Value& a, const Value& b) {
  if (a.is_string() && b.is_string()) {
    Budget::spend_on_bytes(a.text().size() == b.text().size() ? a.text().size() : 0);
    return a.view() == b.view();
  }
  Budget::spend(1);
  if (a.is_number() && b.is_number()) return compare(a, b) == 0;
  if (a.type() != b.type()) return false;
  if (a.is(Type::kUndefined) || a.is_same(b)) return true;
  if (a.is(Type::kDictionary)) {
    return a.length() == b.length() && std::all_of(a.entries().begin(), a.entries().end(), [&](const auto& entry) {
             const Value* other = find_entry(b.entries(), entry.first);
             return other != nullptr && *other == entry.second;
           });
  }
  return are_like_sequences(a, b) && a.items() == b.items();
}

std::partial_ordering compare(const Value& a, const Value& b) {
  Budget::spend(1);
  if (a.is_integral() && b.is_integral()) return a.integer() <=> b.integer();
  if (a.is_number() && b.is_number()) return a.number() <=> b.number();
  if (a.is_string() && b.is_string()) {
    Budget::spend_on_bytes(std::min(a.text().size(), b.text().size()));
    return a.view() <=> b.view();  // UTF-8 sorts as its code points do
  }
  if (are_like_sequences(a, b)) {
    const auto [in_a, in_b] = std::mismatch(a.items().begin(), a.items().end(), b.items().begin(), b.items().end());
    return in_a != a.items().end() && in_b != b.items().end() ? compare(*in_a, *in_b) : a.length() <=> b.length();
  }
  a.require_defined();
  b.require_defined();
  throw RenderError("cannot order " + std::string(a.type_name()) + " and " + std::string(b.type_name()));
}

const Value* find_entry(const Entries& entries, const Value& key) {
  for (const auto& entry : entries) {
    if (entry.first == key) return &entry.second;
  }
  return nullptr;
}

void set_entry(Entries& entries, const Value& key, Value value) {
  for (auto& entry : entries) {
    if (entry.first != key) continue;
    entry.second = std::move(value);
    return;
  }
  entries.emplace_back(key, std::move(value));
}

Value make_pair(Value first, Value second, SequenceKind kind) {
  return {List{std::move(first), std::move(second)}, kind};
}

void Arguments::bind(std::span<const char* const> names, size_t num_required,
                     std::span<std::optional<Value>> values) const {
  if (positional.size() > names.size()) throw RenderError("too many arguments");
  std::copy(positional.begin(), positional.end(), values.begin());
  for (const auto& [keyword, value] : keywords) {
    const auto index = static_cast<size_t>(std::find(names.begin(), names.end(), keyword.view()) - names.begin());
    if (index == names.size() || values[index])
      throw RenderError("unexpected argument '" + std::string(keyword.view()) + "'");
    values[index] = value;
  }
  for (size_t i = 0; i < num_required; ++i) {
    if (!values[i]) throw RenderError(std::string("the argument '") + names[i] + "' is missing");
  }
}

Object::Object(std::string_view type_name, const Value& held)
    : type_name_(type_name), depth_(depth_around(held.depth())) {}

Value Object::attribute(const Value& /*self*/, const Value& name) { return Value::missing(name); }

Value Object::call(const Arguments& /*arguments*/) {
  throw RenderError("a " + std::string(type_name_) + " cannot be called");
}

Value make_function(Builtin function, const Value& self) { return {make_metered<Function>(function, self)}; }

}  // namespace outrider::jinja
