#include "server/hub/hub_settings.h"

#include <pwd.h>
#include <unistd.h>

#include <algorithm>
#include <charconv>
#include <cstdlib>
#include <fstream>
#include <initializer_list>

#include "engine/formats/printable.h"
#include "server/hub/text.h"

namespace outrider::hub {
namespace {

namespace fs = std::filesystem;

// The first of these that is set and not blank, or else the empty string.
std::string variable(std::initializer_list<const char*> names) {
  for (const char* name : names) {
    const char* value = std::getenv(name);
    if (value != nullptr && !trimmed(value).empty()) return trimmed(value);
  }
  return {};
}

bool is_on(std::initializer_list<const char*> names) {
  const std::string value = lowercase(variable(names));
  return value == "1" || value == "on" || value == "yes" || value == "true";
}

fs::path home_folder() {
  if (const std::string home = variable({"HOME"}); !home.empty()) return home;
  if (const passwd* user = getpwuid(getuid())) return user->pw_dir;
  return "/";
}

fs::path path_variable(std::initializer_list<const char*> names, const fs::path& fallback) {
  const std::string value = variable(names);
  if (value == "~" || value.starts_with("~/")) return home_folder().string() + value.substr(1);
  return value.empty() ? fallback : fs::path(value);
}

int seconds_variable(const char* name, int fallback) {
  constexpr double kMaxSeconds = 86400;
  const std::string value = variable({name});
  if (value.empty()) return fallback;
  double seconds = 0;
  const auto [end, error] = std::from_chars(value.data(), value.data() + value.size(), seconds);
  if (error != std::errc() || end != value.data() + value.size() || !(seconds > 0)) {
    throw HubError(name + (" must be a positive number of seconds, but is " + engine::printable(value)));
  }
  return static_cast<int>(std::clamp(seconds, 1.0, kMaxSeconds));
}

std::string find_token(const fs::path& hf_home) {
  std::string token = variable({"HF_TOKEN", "HUGGING_FACE_HUB_TOKEN"});
  if (token.empty()) {
    std::ifstream file(path_variable({"HF_TOKEN_PATH"}, hf_home / "token"));
    for (std::string line; token.empty() && std::getline(file, line);) token = trimmed(line);
  }
  if (!std::ranges::all_of(token, [](unsigned char c) { return c > ' ' && c <= '~'; })) {
    throw HubError("the Hugging Face token holds a space or a special character; check HF_TOKEN and the token file");
  }
  return token;
}

}  // namespace

HubSettings settings_from_environment() {
  const fs::path user_cache = path_variable({"XDG_CACHE_HOME"}, home_folder() / ".cache");
  const fs::path hf_home = path_variable({"HF_HOME"}, user_cache / "huggingface");

  HubSettings settings;
  if (const std::string endpoint = variable({"HF_ENDPOINT", "MODEL_ENDPOINT"}); !endpoint.empty()) {
    settings.endpoint = endpoint.substr(0, endpoint.find_last_not_of('/') + 1);
  }
  if (!is_on({"HF_HUB_DISABLE_IMPLICIT_TOKEN"})) settings.token = find_token(hf_home);
  settings.cache_folder = path_variable({"LLAMA_CACHE", "HF_HUB_CACHE", "HUGGINGFACE_HUB_CACHE"}, hf_home / "hub");
  settings.ca_file = variable({"SSL_CERT_FILE", "REQUESTS_CA_BUNDLE", "CURL_CA_BUNDLE"});
  settings.offline = is_on({"HF_HUB_OFFLINE", "TRANSFORMERS_OFFLINE"});
  settings.listing_timeout_s = seconds_variable("HF_HUB_ETAG_TIMEOUT", settings.listing_timeout_s);
  settings.download_timeout_s = seconds_variable("HF_HUB_DOWNLOAD_TIMEOUT", settings.download_timeout_s);
  settings.draw_progress_bar = isatty(STDERR_FILENO) == 1 && !is_on({"HF_HUB_DISABLE_PROGRESS_BARS"});
  return settings;
}

}  // namespace outrider::hub
