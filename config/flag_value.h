// The value of one flag, variable or line of a file, and the forms that it can be read in.
#pragma once

#include <cstddef>
#include <cstdint>
#include <filesystem>
#include <initializer_list>
#include <limits>
#include <optional>
#include <stdexcept>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

namespace outrider::config {

inline constexpr int kMaxCount = std::numeric_limits<int>::max();
inline constexpr size_t kMebibyte = size_t{1} << 20U;

// A bad setting. Each line of the message is one sentence that names the flag, the variable, or the file and line.
class UsageError : public std::runtime_error {
 public:
  using std::runtime_error::runtime_error;
};

// Each reader throws UsageError if the text does not have its form. Letter case and outer spaces do not count.
class FlagValue {
 public:
  // `origin` is such as "-c", "LLAMA_ARG_CTX_SIZE" or "a.conf:3: ctx-size". Relative paths start from `folder`.
  FlagValue(std::string origin, std::string text, std::filesystem::path folder = {})
      : origin_(std::move(origin)), text_(std::move(text)), folder_(std::move(folder)) {}

  [[nodiscard]] const std::string& origin() const { return origin_; }
  [[nodiscard]] const std::string& text() const { return text_; }
  [[nodiscard]] FlagValue with_text(std::string_view text) const { return {origin_, std::string(text), folder_}; }

  [[nodiscard]] std::string word() const;  // trimmed, in lower case
  [[nodiscard]] std::filesystem::path path() const;
  [[nodiscard]] bool is_on() const;
  [[nodiscard]] std::optional<bool> on_off_or_auto() const;
  [[nodiscard]] std::optional<int> try_integer() const;
  [[nodiscard]] int integer(int lowest, int highest = kMaxCount) const;
  [[nodiscard]] uint64_t unsigned_integer() const;
  [[nodiscard]] std::optional<float> try_number() const;
  [[nodiscard]] float number(float lowest, float highest) const;
  // 24G, 24Gi and 24GiB count in powers of 1,024, and 24GB in powers of 1,000. A bare number counts `unit_bytes`.
  [[nodiscard]] size_t num_bytes(size_t unit_bytes = 1) const;
  // The items that are not blank, trimmed. One in double quotes may hold separators, as in CSV.
  [[nodiscard]] std::vector<FlagValue> items(std::string_view separators = ",") const;

  template <typename Choice>
  [[nodiscard]] Choice choice(std::initializer_list<std::pair<std::string_view, Choice>> choices) const {
    std::string names;
    for (const auto& [name, result] : choices) {
      if (name == word()) return result;
      names.append(names.empty() ? "" : ", ").append(name);
    }
    expect("one of " + names);
  }

  // "ORIGIN takes FORM, not "TEXT"". It shows the text, so it is not for secrets.
  [[noreturn]] void expect(const std::string& form) const;
  // "ORIGIN PREDICATE"
  [[noreturn]] void refuse(const std::string& predicate) const;

 private:
  std::string origin_;
  std::string text_;
  std::filesystem::path folder_;
};

}  // namespace outrider::config
