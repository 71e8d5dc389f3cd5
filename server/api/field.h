// Typed access to a request's JSON. A wrong type or range throws an ApiError that names the field.
#pragma once

#include <cstdint>
#include <initializer_list>
#include <limits>
#include <string>
#include <string_view>

#include "server/api/json.h"

namespace outrider::server::api {

// A place in a document that outlives it. It may hold nothing: null counts as absent.
class Field {
 public:
  static constexpr int64_t kMaxInteger = std::numeric_limits<int64_t>::max();

  struct Iterator {
    Field operator*() const { return array->at(index); }
    void operator++() { ++index; }
    bool operator==(const Iterator&) const = default;

    const Field* array;
    size_t index;
  };

  explicit Field(const Json& body) : Field(&body, {}) {}

  [[nodiscard]] explicit operator bool() const { return value_ != nullptr; }
  [[nodiscard]] const std::string& path() const { return path_; }  // "messages[2].role"
  [[nodiscard]] const Json& json() const;
  [[nodiscard]] bool is_string() const;
  [[nodiscard]] bool is_object() const;

  // A member of this object; absent if this is.
  [[nodiscard]] Field operator[](std::string_view key) const;
  // The first of the members that is present.
  [[nodiscard]] Field any_of(std::initializer_list<std::string_view> keys) const;
  [[nodiscard]] Field at(size_t index) const;  // of an array, within its size
  // Over an array's elements; there are none if this is absent.
  [[nodiscard]] Iterator begin() const { return {this, 0}; }
  [[nodiscard]] Iterator end() const { return {this, *this ? array_size() : 0}; }

  // These refuse an absent field.
  [[nodiscard]] bool boolean() const;
  [[nodiscard]] int64_t integer(int64_t lowest, int64_t highest) const;  // 3.0 is one
  [[nodiscard]] float number(float lowest, float highest) const;
  [[nodiscard]] const std::string& string() const;
  [[nodiscard]] const Json& object() const;
  [[nodiscard]] size_t array_size() const;

  [[nodiscard]] bool boolean_or(bool fallback) const { return *this ? boolean() : fallback; }
  [[nodiscard]] std::string string_or(const std::string& fallback) const { return *this ? string() : fallback; }
  [[nodiscard]] int integer_or(int fallback, int lowest, int highest = std::numeric_limits<int>::max()) const {
    return *this ? static_cast<int>(integer(lowest, highest)) : fallback;
  }
  [[nodiscard]] float number_or(float fallback, float lowest, float highest) const {
    return *this ? number(lowest, highest) : fallback;
  }

  [[noreturn]] void refuse(const std::string& complaint) const;
  [[noreturn]] void refuse_unsupported() const;

 private:
  Field(const Json* value, std::string path);

  const Json* value_;
  std::string path_;
};

}  // namespace outrider::server::api
