// The JSON in a model's folder.
#pragma once

#include <filesystem>
#include <nlohmann/json_fwd.hpp>
#include <string>
#include <string_view>

namespace outrider::engine {

// These throw ModelError, without the file's name, for anything but a JSON object of modest size and depth.
nlohmann::json parse_json_object(std::string_view text);
nlohmann::json read_json_object(const std::filesystem::path& path);

// Null if `object` is no object, lacks the member, or has null for it.
const nlohmann::json* find_member(const nlohmann::json& object, const std::string& name);

inline constexpr size_t kMaxJsonBytes = size_t{100} << 20;  // the safetensors format's own limit for a header

}  // namespace outrider::engine
