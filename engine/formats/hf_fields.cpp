#include "engine/formats/hf_fields.h"

#include <algorithm>
#include <cmath>
#include <nlohmann/json.hpp>

#include "engine/formats/json_object.h"
#include "engine/formats/metadata.h"
#include "engine/formats/printable.h"

namespace outrider::engine {
namespace {

using nlohmann::json;

template <typename T>
T checked_field(const json* value, const std::string& name, const std::optional<T>& fallback, const char* kind,
                bool (*is_valid)(const json&)) {
  if (value == nullptr && !fallback) throw ModelError(name + " is missing");
  if (value == nullptr) return *fallback;
  if (!is_valid(*value)) throw ModelError(name + " must be " + kind + ", but is " + printable(value->dump()));
  return value->get<T>();
}

template <int kLeast>
bool is_count(const json& value) {
  if (!value.is_number()) return false;
  const auto number = value.get<double>();
  return number >= kLeast && number <= (1 << 24) && number == std::floor(number);
}

}  // namespace

const json* HfFields::find(const std::string& name) const { return find_member(*object_, name); }

bool HfFields::is_null(const std::string& name) const { return object_->contains(name) && !has(name); }

bool HfFields::has_items(const std::string& name) const { return has(name) && !find(name)->empty(); }

std::vector<std::string> HfFields::names() const {
  std::vector<std::string> result;
  for (auto member = object_->begin(); member != object_->end(); ++member) result.push_back(member.key());
  return result;
}

int HfFields::count(const std::string& name, std::optional<int> fallback) const {
  return checked_field(find(name), name, fallback, "a whole number from 1 to 2^24", is_count<1>);
}

int HfFields::count_from_zero(const std::string& name, int fallback) const {
  return checked_field(find(name), name, std::optional(fallback), "a whole number from 0 to 2^24", is_count<0>);
}

double HfFields::number(const std::string& name, std::optional<double> fallback) const {
  return checked_field(find(name), name, fallback, "a positive number",
                       [](const json& value) { return value.is_number() && value.get<double>() > 0; });
}

bool HfFields::flag(const std::string& name, std::optional<bool> fallback) const {
  return checked_field(find(name), name, fallback, "true or false",
                       [](const json& value) { return value.is_boolean(); });
}

std::string HfFields::text(const std::string& name, const std::optional<std::string>& fallback) const {
  return checked_field(find(name), name, fallback, "a string", [](const json& value) { return value.is_string(); });
}

std::vector<std::string> HfFields::texts(const std::string& name) const {
  return checked_field(
      find(name), name, std::optional(std::vector<std::string>{}), "a list of strings",
      [](const json& value) { return value.is_array() && std::ranges::all_of(value, &json::is_string); });
}

HfFields HfFields::object(const std::string& name) const {
  static const json kEmpty = json::object();
  if (has(name) && !find(name)->is_object()) throw ModelError(name + " must be an object");
  return HfFields(has(name) ? *find(name) : kEmpty);
}

}  // namespace outrider::engine
