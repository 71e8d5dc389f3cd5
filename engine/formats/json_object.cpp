#include "engine/formats/json_object.h"

#include <algorithm>
#include <array>
#include <nlohmann/json.hpp>

#include "engine/formats/input_file.h"

namespace outrider::engine {
namespace {

// Bounds the depth, since copying, comparing and printing a value recurse. The parser's own callback could do it, but
// makes parsing quadratic in an object's size. Also quotes the NaN and Infinity that Python writes, so that they are
// refused only in a setting that is used.
std::string prepare_for_parser(std::string_view text) {
  constexpr int kMaxDepth = 64;
  constexpr std::array<std::string_view, 3> kNonFinite = {"NaN", "Infinity", "-Infinity"};
  std::string prepared;
  size_t num_copied_bytes = 0;
  int depth = 0;
  bool in_string = false;
  for (size_t i = 0; i < text.size(); ++i) {
    const char character = text[i];
    if (character == '\\') ++i;
    if (character == '"') in_string = !in_string;
    if (in_string) continue;
    if (character == '[' || character == '{') ++depth;
    if (character == ']' || character == '}') --depth;
    if (depth > kMaxDepth) throw ModelError("the JSON is nested too deeply");
    for (const std::string_view word : kNonFinite) {
      if (character != word[0] || !text.substr(i).starts_with(word)) continue;
      prepared.append(text.substr(num_copied_bytes, i - num_copied_bytes)).append("\"").append(word).append("\"");
      num_copied_bytes = i + word.size();
      i = num_copied_bytes - 1;
    }
  }
  return prepared.append(text.substr(num_copied_bytes));
}

}  // namespace

nlohmann::json parse_json_object(std::string_view text) {
  try {
    nlohmann::json value = nlohmann::json::parse(prepare_for_parser(text));
    if (!value.is_object()) throw ModelError("the JSON is not an object");
    return value;
  } catch (const nlohmann::json::parse_error& error) {
    std::string_view cause = error.what();  // "[...] parse error at line 1, column 2: cause; last read: '<any bytes>'"
    cause = cause.substr(0, cause.find("; last read"));
    throw ModelError("invalid JSON" + std::string(cause.substr(std::min(cause.find(" at "), cause.size()))));
  } catch (const nlohmann::json::out_of_range&) {
    throw ModelError("the JSON holds a number that is out of range");
  }
}

nlohmann::json read_json_object(const std::filesystem::path& path) {
  const InputFile file(path);
  if (file.num_bytes() > kMaxJsonBytes) throw ModelError("the file is larger than 100 MiB");
  return parse_json_object(file.read(0, file.num_bytes()));
}

const nlohmann::json* find_member(const nlohmann::json& object, const std::string& name) {
  const auto found = object.find(name);
  return found == object.end() || found->is_null() ? nullptr : &*found;
}

}  // namespace outrider::engine
