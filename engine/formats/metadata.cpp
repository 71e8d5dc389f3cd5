#include "engine/formats/metadata.h"

#include <array>
#include <utility>

#include "engine/formats/printable.h"

namespace outrider::engine {
namespace {

// In the order of Metadata::Value's alternatives.
constexpr std::array<const char*, std::variant_size_v<Metadata::Value>> kKindNames{
    "a boolean", "an integer", "a number", "a string", "a list of integers", "a list of numbers", "a list of strings"};

template <typename T>
const T* expect(const Metadata::Value* value, std::string_view key) {
  if (value == nullptr) return nullptr;
  if (const T* held = std::get_if<T>(value)) return held;
  throw ModelError("key " + printable(key) + " must be " + kKindNames.at(Metadata::Value(T{}).index()) + ", but is " +
                   kKindNames.at(value->index()));
}

template <typename T>
std::optional<T> copy_of(const T* value) {
  return value != nullptr ? std::optional<T>(*value) : std::nullopt;
}

}  // namespace

void Metadata::set(std::string key, Value value) { values_.insert_or_assign(std::move(key), std::move(value)); }

const Metadata::Value* Metadata::find(std::string_view key) const {
  const auto found = values_.find(key);
  return found == values_.end() ? nullptr : &found->second;
}

std::optional<bool> Metadata::boolean(std::string_view key) const { return copy_of(expect<bool>(find(key), key)); }

std::optional<int64_t> Metadata::integer(std::string_view key) const {
  return copy_of(expect<int64_t>(find(key), key));
}

std::optional<double> Metadata::number(std::string_view key) const {
  const Value* value = find(key);
  if (const auto* whole = std::get_if<int64_t>(value)) return static_cast<double>(*whole);
  return copy_of(expect<double>(value, key));
}

std::optional<std::string> Metadata::text(std::string_view key) const {
  return copy_of(expect<std::string>(find(key), key));
}

const std::vector<int64_t>* Metadata::integers(std::string_view key) const {
  return expect<std::vector<int64_t>>(find(key), key);
}

const std::vector<float>* Metadata::numbers(std::string_view key) const {
  return expect<std::vector<float>>(find(key), key);
}

const std::vector<std::string>* Metadata::texts(std::string_view key) const {
  return expect<std::vector<std::string>>(find(key), key);
}

}  // namespace outrider::engine
