// Typed access to an object of config.json.
#pragma once

#include <nlohmann/json_fwd.hpp>
#include <optional>
#include <string>
#include <vector>

namespace outrider::engine {

// A field that is null counts as absent, and one without a fallback is required. Errors are ModelErrors that name it.
class HfFields {
 public:
  explicit HfFields(const nlohmann::json& object) : object_(&object) {}

  [[nodiscard]] bool has(const std::string& name) const { return find(name) != nullptr; }
  [[nodiscard]] bool is_null(const std::string& name) const;
  [[nodiscard]] bool has_items(const std::string& name) const;
  [[nodiscard]] std::vector<std::string> names() const;

  [[nodiscard]] int count(const std::string& name, std::optional<int> fallback = {}) const;
  [[nodiscard]] int count_from_zero(const std::string& name, int fallback) const;
  [[nodiscard]] double number(const std::string& name, std::optional<double> fallback = {}) const;  // positive
  [[nodiscard]] bool flag(const std::string& name, std::optional<bool> fallback) const;
  [[nodiscard]] std::string text(const std::string& name, const std::optional<std::string>& fallback = {}) const;
  // These two are empty if absent.
  [[nodiscard]] std::vector<std::string> texts(const std::string& name) const;
  [[nodiscard]] HfFields object(const std::string& name) const;

 private:
  [[nodiscard]] const nlohmann::json* find(const std::string& name) const;

  const nlohmann::json* object_;
};

}  // namespace outrider::engine
