// A model's keys and values.
#pragma once

#include <cstdint>
#include <map>
#include <optional>
#include <stdexcept>
#include <string>
#include <string_view>
#include <variant>
#include <vector>

namespace outrider::engine {

// The model cannot be used. The message gives the cause; whoever opened the model puts the file's name before it.
class ModelError : public std::runtime_error {
 public:
  using std::runtime_error::runtime_error;
};

// Getters give nothing for an absent key, and throw ModelError, naming the key, for a value of another kind.
class Metadata {
 public:
  // Integers of every width are widened; so are the elements of boolean arrays.
  using Value = std::variant<bool, int64_t, double, std::string, std::vector<int64_t>, std::vector<float>,
                             std::vector<std::string>>;

  void set(std::string key, Value value);
  [[nodiscard]] const Value* find(std::string_view key) const;
  [[nodiscard]] const auto& values() const { return values_; }

  [[nodiscard]] std::optional<bool> boolean(std::string_view key) const;
  [[nodiscard]] std::optional<int64_t> integer(std::string_view key) const;
  [[nodiscard]] std::optional<double> number(std::string_view key) const;  // integers too
  [[nodiscard]] std::optional<std::string> text(std::string_view key) const;
  [[nodiscard]] const std::vector<int64_t>* integers(std::string_view key) const;
  [[nodiscard]] const std::vector<float>* numbers(std::string_view key) const;
  [[nodiscard]] const std::vector<std::string>* texts(std::string_view key) const;

 private:
  std::map<std::string, Value, std::less<>> values_;
};

}  // namespace outrider::engine
