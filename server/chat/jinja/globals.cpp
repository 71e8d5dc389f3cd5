// Jinja's global functions, and the two that transformers adds.
#include <chrono>
#include <ctime>

#include "server/chat/jinja/builtins.h"
#include "server/chat/jinja/formatting.h"
#include "server/chat/jinja/printing.h"
#include "server/chat/template_error.h"

namespace outrider::jinja {
namespace {

constexpr size_t kMaxRangeItems = 100'000;  // the sandbox's

Value range(const Value& /*self*/, const Arguments& arguments) {
  const auto [first, second, third] = arguments.bind({"start", "stop", "step"}, 1);
  const int64_t stop = second.value_or(*first).integer();
  const int64_t step = third.value_or(1).integer();
  if (step == 0) throw RenderError("a range's step is zero");
  List items;
  for (int64_t i = second ? first->integer() : 0; step > 0 ? i < stop : i > stop;) {
    if (items.size() == kMaxRangeItems) throw RenderError("a range has more than 100000 items");
    items.emplace_back(i);
    if (__builtin_add_overflow(i, step, &i)) break;
  }
  return {std::move(items), SequenceKind::kRange};
}

// From a mapping or pairs, then keywords.
Entries collect_entries(const Arguments& arguments) {
  if (arguments.positional.size() > 1) throw RenderError("too many arguments");
  Entries entries;
  for (const Value& source : arguments.positional) {
    const Value pairs = source.is(Value::Type::kDictionary) ? Value(item_pairs(source)) : source.iterated();
    for (const Value& pair : pairs.items()) {
      if (pair.items().size() != 2) throw RenderError("expected pairs of a key and a value");
      set_entry(entries, pair.items()[0], pair.items()[1]);
    }
  }
  for (const auto& [key, value] : arguments.keywords) set_entry(entries, key, value);
  return entries;
}

Value dict(const Value& /*self*/, const Arguments& arguments) { return collect_entries(arguments); }

Value raise_exception(const Value& /*self*/, const Arguments& arguments) {
  throw server::TemplateError(std::string(to_string(arguments.only("message")).view()));
}

Value strftime_now(const Value& /*self*/, const Arguments& arguments) {
  const Value format = arguments.only("format");
  const auto since_epoch = std::chrono::system_clock::now().time_since_epoch();
  const int64_t microseconds = std::chrono::duration_cast<std::chrono::microseconds>(since_epoch).count();
  const std::time_t seconds = microseconds / 1'000'000;
  std::tm local{};
  localtime_r(&seconds, &local);

  // Python fills in %f itself, and its datetime.now() has no zone.
  bool in_directive = false;
  const Text pattern = rewrite_characters(format.text(), [&](char32_t code, std::string& bytes) {
    if (!std::exchange(in_directive, code == '%' && !in_directive)) {
      if (in_directive) bytes.clear();
    } else if (code == 'f') {
      bytes = format_with_percent(Text("%06d"), microseconds % 1'000'000).view();
    } else {
      bytes = code == 'z' || code == 'Z' ? "" : "%" + bytes;
    }
  });
  MeteredVector<char> buffer(16 * pattern.size() + 1);
  const size_t num_bytes = std::strftime(buffer.data(), buffer.size(), std::string(pattern.view()).c_str(), &local);
  return Text({buffer.data(), num_bytes}, /*is_input=*/!format.text().input_ranges().empty());
}

// Gives nothing on its first call, and its separator after that.
class Joiner : public Object {
 public:
  explicit Joiner(const Value& separator) : Object("joiner", separator), separator_(separator) {}

  [[nodiscard]] bool is_callable() const override { return true; }
  Value call(const Arguments& arguments) override {
    arguments.expect_none();
    return std::exchange(is_used_, true) ? separator_ : Text();
  }

 private:
  Value separator_;
  bool is_used_ = false;
};

Value joiner(const Value& /*self*/, const Arguments& arguments) {
  return {make_metered<Joiner>(arguments.bind({"sep"})[0].value_or(Value::string(", ")))};
}

class Cycler : public Object {
 public:
  explicit Cycler(const Value& items) : Object("cycler", items), items_(items) {}

  [[nodiscard]] Value attribute(const Value& self, const Value& name) override {
    if (name.view() == "current") return items_.items()[index_];
    if (name.view() == "next") return make_function(next, self);
    if (name.view() == "reset") return make_function(reset, self);
    return Value::missing(name);
  }

 private:
  static Value next(const Value& self, const Arguments& /*arguments*/) {
    auto& cycler = static_cast<Cycler&>(self.object());
    return cycler.items_.items()[std::exchange(cycler.index_, (cycler.index_ + 1) % cycler.items_.length())];
  }
  static Value reset(const Value& self, const Arguments& /*arguments*/) {
    static_cast<Cycler&>(self.object()).index_ = 0;
    return Value::none();
  }

  Value items_;
  size_t index_ = 0;
};

Value cycler(const Value& /*self*/, const Arguments& arguments) {
  if (arguments.positional.empty()) throw RenderError("a cycler needs at least one item");
  return {make_metered<Cycler>(arguments.positional)};
}

class NamespaceMaker : public Object {
 public:
  explicit NamespaceMaker(MeteredVector<std::shared_ptr<Namespace>>& made) : Object("function"), made_(made) {}

  [[nodiscard]] bool is_callable() const override { return true; }
  Value call(const Arguments& arguments) override {
    const std::shared_ptr<Namespace> space = made_.emplace_back(make_metered<Namespace>());
    space->attributes = collect_entries(arguments);
    return {space};
  }

 private:
  MeteredVector<std::shared_ptr<Namespace>>& made_;
};

constexpr NamedBuiltin kFunctions[] = {{"cycler", cycler}, {"dict", dict},
                                       {"joiner", joiner}, {"raise_exception", raise_exception},
                                       {"range", range},   {"strftime_now", strftime_now}};

}  // namespace

Value Namespace::attribute(const Value& /*self*/, const Value& name) {
  const Value* value = find_entry(attributes, name);
  return value != nullptr ? *value : Value::missing(name);
}

Globals::Globals() {
  for (const auto& [name, function] : kFunctions) functions_.emplace_back(Text(name), make_function(function));
  functions_.emplace_back(Text("namespace"), Value(make_metered<NamespaceMaker>(namespaces_)));
}

Globals::~Globals() {
  for (const auto& space : namespaces_) space->attributes.clear();
}

}  // namespace outrider::jinja
