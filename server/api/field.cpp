#include "server/api/field.h"

#include <cmath>
#include <nlohmann/json.hpp>
#include <sstream>

#include "server/api/error.h"

namespace outrider::server::api {

Field::Field(const Json* value, std::string path)
    : value_(value != nullptr && !value->is_null() ? value : nullptr), path_(std::move(path)) {}

const Json& Field::json() const {
  if (value_ == nullptr) refuse("is required");
  return *value_;
}

bool Field::is_string() const { return value_ != nullptr && value_->is_string(); }

bool Field::is_object() const { return value_ != nullptr && value_->is_object(); }

Field Field::operator[](std::string_view key) const {
  std::string path = path_.empty() ? path_ : path_ + '.';
  path += key;
  if (value_ == nullptr) return {nullptr, std::move(path)};
  const auto member = object().find(key);
  return {member != value_->end() ? &*member : nullptr, std::move(path)};
}

Field Field::any_of(std::initializer_list<std::string_view> keys) const {
  for (const std::string_view key : keys) {
    if (Field member = (*this)[key]) return member;
  }
  return (*this)[*keys.begin()];
}

Field Field::at(size_t index) const { return {&json().at(index), path_ + '[' + std::to_string(index) + ']'}; }

bool Field::boolean() const {
  if (!json().is_boolean()) refuse("must be true or false");
  return value_->get<bool>();
}

int64_t Field::integer(int64_t lowest, int64_t highest) const {
  const Json& value = json();
  bool is_whole = value.is_number_integer() && !(value.is_number_unsigned() && value.get<uint64_t>() > kMaxInteger);
  if (value.is_number_float()) {
    const auto real = value.get<double>();
    is_whole = std::abs(real) < 0x1p63 && real == std::trunc(real);
  }
  if (!is_whole || value.get<int64_t>() < lowest || value.get<int64_t>() > highest) {
    refuse("must be an integer from " + std::to_string(lowest) + " to " + std::to_string(highest));
  }
  return value.get<int64_t>();
}

float Field::number(float lowest, float highest) const {
  const Json& value = json();
  if (!value.is_number() || value.get<double>() < lowest || value.get<double>() > highest) {
    std::ostringstream complaint;
    complaint << "must be a number from " << lowest << " to " << highest;
    refuse(complaint.str());
  }
  return value.get<float>();
}

const std::string& Field::string() const {
  if (!json().is_string()) refuse("must be a string");
  return value_->get_ref<const std::string&>();
}

const Json& Field::object() const {
  if (!json().is_object()) refuse("must be an object");
  return *value_;
}

size_t Field::array_size() const {
  if (!json().is_array()) refuse("must be an array");
  return value_->size();
}

void Field::refuse(const std::string& complaint) const { throw ApiError::bad_field(path_, complaint); }

void Field::refuse_unsupported() const { throw ApiError::unsupported(path_); }

}  // namespace outrider::server::api
