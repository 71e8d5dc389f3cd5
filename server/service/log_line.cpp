#include "server/service/log_line.h"

#include <spdlog/fmt/fmt.h>

#include <array>
#include <ctime>

#include "engine/text/utf8.h"

namespace outrider::server {
namespace {

// Controls, the line and paragraph separators, and the marks that reorder text.
bool upsets_a_line(char32_t code) {
  return code < ' ' || (code >= 0x7F && code <= 0x9F) || (code >= 0x2028 && code <= 0x202E) ||
         (code >= 0x2066 && code <= 0x2069);
}

std::string escape_for_log(std::string_view text, bool is_json) {
  std::string line;
  while (!text.empty()) {
    const engine::Utf8Character character = engine::first_character(text);
    text.remove_prefix(character.num_bytes);
    if (character.code == '\n') {
      line += "\\n";
    } else if (upsets_a_line(character.code)) {
      line += fmt::format("\\u{:04x}", static_cast<uint32_t>(character.code));
    } else {
      if (is_json && (character.code == '"' || character.code == '\\')) line += '\\';
      engine::append_utf8(line, character.code);
    }
  }
  return line;
}

std::string time_stamp(std::chrono::system_clock::time_point time, bool is_utc) {
  const auto milliseconds = std::chrono::duration_cast<std::chrono::milliseconds>(time.time_since_epoch()).count();
  const std::time_t seconds = milliseconds / 1000;
  std::tm parts{};
  (is_utc ? gmtime_r : localtime_r)(&seconds, &parts);
  std::array<char, 32> text{};
  std::strftime(text.data(), text.size(), is_utc ? "%FT%T" : "%F %T", &parts);
  return fmt::format("{}.{:03}{}", text.data(), milliseconds % 1000, is_utc ? "Z" : "");
}

}  // namespace

std::string as_one_line(std::string_view text) { return escape_for_log(text, /*is_json=*/false); }

std::string format_log_line(const LogEntry& entry, config::LogFormat format) {
  const bool is_json = format == config::LogFormat::kJson;
  const std::string message = escape_for_log(entry.message, is_json);
  const std::string id = escape_for_log(entry.request_id, is_json);
  if (is_json) {
    return fmt::format(R"({{"time":"{}","level":"{}",{}"message":"{}"}})", time_stamp(entry.time, /*is_utc=*/true),
                       entry.level, id.empty() ? "" : R"("request_id":")" + id + R"(",)", message) +
           '\n';
  }
  const std::string text = id.empty() ? message : "[" + id + "] " + message;
  if (format == config::LogFormat::kJournal) return fmt::format("<{}>{}\n", entry.priority, text);
  return fmt::format("{} {}: {}\n", time_stamp(entry.time, /*is_utc=*/false), entry.level, text);
}

}  // namespace outrider::server
