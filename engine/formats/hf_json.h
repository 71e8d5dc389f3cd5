// Lenient access to the JSON files of a Hugging Face folder. Inside read_if_present, a value of the wrong type is a
// ModelError that names the file.
#pragma once

#include <cmath>
#include <filesystem>
#include <nlohmann/json.hpp>
#include <string>
#include <string_view>
#include <vector>

#include "engine/formats/input_file.h"
#include "engine/formats/json_object.h"
#include "engine/formats/printable.h"

namespace outrider::engine::hf_json {

using Json = nlohmann::json;

// Calls `parse` with the file's text, less any byte-order mark, if the file exists. Errors get the file's name.
template <typename Parse>
bool read_if_present(const std::filesystem::path& path, const Parse& parse) {
  std::error_code ignored;
  if (!std::filesystem::exists(path, ignored)) return false;
  in_member(path, [&] {
    const InputFile file(path);
    if (file.num_bytes() > kMaxJsonBytes) throw ModelError("the file is larger than 100 MiB");
    std::string text = file.read(0, file.num_bytes());
    if (text.starts_with("\xEF\xBB\xBF")) text.erase(0, 3);
    try {
      parse(text);
    } catch (const Json::exception& error) {
      const std::string_view message = error.what();
      throw ModelError(std::string(message.substr(message.find(' ') + 1, 200)));  // past "[json.exception.*]"
    }
  });
  return true;
}

// Null if absent.
inline const Json& member(const Json& object, const char* name) {
  static const Json absent;
  const Json* value = find_member(object, name);
  return value == nullptr ? absent : *value;
}

template <typename T>
T member_or(const Json& object, const char* name, T fallback) {
  const Json& value = member(object, name);
  return value.is_null() ? fallback : value.get<T>();
}

inline std::string text_member(const Json& object, const char* name) {
  return member_or<std::string>(object, name, "");
}

// The steps of a stage of the pipeline, which is null, one step, or a Sequence of steps under `list_name`.
inline std::vector<const Json*> steps_of(const Json& stage, const char* list_name) {
  std::vector<const Json*> steps;
  for (std::vector<const Json*> stack{&stage}; !stack.empty();) {
    const Json& step = *stack.back();
    stack.pop_back();
    if (text_member(step, "type") == "Sequence") {
      const Json& list = step.at(list_name);
      for (auto inner = list.rbegin(); inner != list.rend(); ++inner) stack.push_back(&*inner);
    } else if (!step.is_null()) {
      steps.push_back(&step);
    }
  }
  return steps;
}

inline void check_token_id(int64_t id, const std::string& spelling, int64_t vocab_size) {
  if (id >= 0 && id < vocab_size) return;
  throw ModelError("token " + printable(spelling) + " has the id " + std::to_string(id) +
                   ", but the model's vocab_size is " + std::to_string(vocab_size));
}

// The library would convert any number, which for a large fraction is undefined.
inline int64_t token_id(const Json& value) {
  constexpr double kLimit = 0x1p53;
  const auto number = value.get<double>();
  if (std::abs(number) > kLimit || number != std::floor(number)) {
    throw ModelError("a token's id must be a whole number, but is " + value.dump());
  }
  return static_cast<int64_t>(number);
}

}  // namespace outrider::engine::hf_json
