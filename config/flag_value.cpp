#include "config/flag_value.h"

#include <charconv>
#include <cmath>
#include <sstream>

#include "config/words.h"

namespace outrider::config {
namespace {

template <typename Number>
std::optional<Number> read_whole_text(std::string_view text) {
  text = trim(text);
  if (text.starts_with('+') && !text.starts_with("+-")) text.remove_prefix(1);
  Number value{};
  const auto [end, error] = std::from_chars(text.data(), text.data() + text.size(), value);
  if (error != std::errc() || end != text.data() + text.size()) return std::nullopt;
  return value;
}

std::optional<bool> read_on_or_off(const std::string& word) {
  if (word == "on" || word == "true" || word == "1" || word == "enabled" || word == "yes") return true;
  if (word == "off" || word == "false" || word == "0" || word == "disabled" || word == "no") return false;
  return std::nullopt;
}

std::optional<double> bytes_in_unit(std::string_view unit) {
  if (unit == "b") return 1;
  const size_t position = std::string_view("kmgt").find(unit.front());
  if (position == std::string_view::npos) return std::nullopt;
  unit.remove_prefix(1);
  if (unit.empty() || unit == "i" || unit == "ib") return std::pow(1024.0, position + 1);
  if (unit == "b") return std::pow(1000.0, position + 1);
  return std::nullopt;
}

}  // namespace

std::string FlagValue::word() const { return lower_case(trim(text_)); }

std::filesystem::path FlagValue::path() const { return text_.empty() ? std::filesystem::path() : folder_ / text_; }

bool FlagValue::is_on() const {
  if (const std::optional<bool> value = read_on_or_off(word())) return *value;
  expect("on or off");
}

std::optional<bool> FlagValue::on_off_or_auto() const {
  if (word() == "auto" || word() == "-1") return std::nullopt;
  if (const std::optional<bool> value = read_on_or_off(word())) return value;
  expect("on, off or auto");
}

std::optional<int> FlagValue::try_integer() const { return read_whole_text<int>(text_); }

int FlagValue::integer(int lowest, int highest) const {
  if (const std::optional<int> value = try_integer(); value && *value >= lowest && *value <= highest) return *value;
  expect("a whole number from " + std::to_string(lowest) + " to " + std::to_string(highest));
}

uint64_t FlagValue::unsigned_integer() const {
  if (const std::optional<uint64_t> value = read_whole_text<uint64_t>(text_)) return *value;
  expect("a whole number of up to 64 bits");
}

std::optional<float> FlagValue::try_number() const {
  const std::optional<float> value = read_whole_text<float>(text_);
  return value && std::isfinite(*value) ? value : std::nullopt;
}

float FlagValue::number(float lowest, float highest) const {
  if (const std::optional<float> value = try_number(); value && *value >= lowest && *value <= highest) return *value;
  std::ostringstream form;
  form << "a number from " << lowest << " to " << highest;
  expect(form.str());
}

size_t FlagValue::num_bytes(size_t unit_bytes) const {
  constexpr double kMaxBytes = 0x1p60;  // so that sums of sizes cannot overflow
  const std::string size = word();
  const std::string_view digits = std::string_view(size).substr(0, size.find_first_not_of("0123456789."));
  const std::string_view unit = trim(std::string_view(size).substr(digits.size()));
  const std::optional<double> count = read_whole_text<double>(digits);
  const std::optional<double> scale = unit.empty() ? static_cast<double>(unit_bytes) : bytes_in_unit(unit);
  if (!count || !scale || *count * *scale > kMaxBytes) expect("a size such as 512M, 24G or 1.5GiB");
  return static_cast<size_t>(std::llround(*count * *scale));
}

std::vector<FlagValue> FlagValue::items(std::string_view separators) const {
  std::vector<FlagValue> result;
  std::string item;
  const auto finish_item = [&] {
    if (!trim(item).empty()) result.push_back(with_text(trim(item)));
    item.clear();
  };
  bool is_quoted = false;
  for (size_t i = 0; i < text_.size(); ++i) {
    const char c = text_[i];
    if (c == '"' && is_quoted && text_[i + 1] == '"') {
      item += text_[i++];
    } else if (c == '"' && (is_quoted || item.empty())) {
      is_quoted = !is_quoted;
    } else if (!is_quoted && separators.find(c) != std::string_view::npos) {
      finish_item();
    } else if (c != ' ' || !item.empty()) {
      item += c;
    }
  }
  finish_item();
  return result;
}

void FlagValue::expect(const std::string& form) const {
  // Where the value was forgotten, this is the next flag, which may be --api-key=SECRET.
  const std::string shown = text_.starts_with('-') ? text_.substr(0, text_.find('=')) : text_;
  refuse("takes " + form + ", not \"" + one_line(shown) + "\"");
}

void FlagValue::refuse(const std::string& predicate) const { throw UsageError(origin_ + " " + predicate); }

}  // namespace outrider::config
