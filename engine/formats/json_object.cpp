#include "engine/formats/json_object.h"

#include <nlohmann/json.hpp>

#include "engine/formats/input_file.h"

namespace outrider::engine {
namespace {

// Copying, comparing and printing a value recurse, so depth has to be bounded. The parser's own callback could do it,
// but makes parsing quadratic in an object's size.
bool nests_too_deeply(std::string_view text) {
  constexpr int kMaxDepth = 64;
  int depth = 0;
  bool in_string = false;
  for (size_t i = 0; i < text.size() && depth <= kMaxDepth; ++i) {
    const char character = text[i];
    if (character == '\\') ++i;
    if (character == '"') in_string = !in_string;
    if (in_string) continue;
    if (character == '[' || character == '{') ++depth;
    if (character == ']' || character == '}') --depth;
  }
  return depth > kMaxDepth;
}

}  // namespace

nlohmann::json parse_json_object(std::string_view text) {
  if (nests_too_deeply(text)) throw ModelError("the JSON is nested too deeply");
  try {
    nlohmann::json value = nlohmann::json::parse(text);
    if (!value.is_object()) throw ModelError("the JSON is not an object");
    return value;
  } catch (const nlohmann::json::parse_error& error) {
    throw ModelError("invalid JSON at byte " + std::to_string(error.byte));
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
