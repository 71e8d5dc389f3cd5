// Where the hub and its cache are, and how to talk to it.
#pragma once

#include <filesystem>
#include <stdexcept>
#include <string>

namespace outrider::hub {

// The model cannot be fetched. The message is one sentence with the cause, and the remedy where there is one.
class HubError : public std::runtime_error {
 public:
  using std::runtime_error::runtime_error;
};

struct HubSettings {
  std::string endpoint = "https://huggingface.co";
  std::string token;
  std::filesystem::path cache_folder;
  std::string ca_file;  // empty for the system's certificates
  bool offline = false;
  int listing_timeout_s = 10;   // the longest silence while connecting to the hub or reading a list of files
  int download_timeout_s = 30;  // the same for a download, which then resumes
  int retry_delay_ms = 1000;
  bool draw_progress_bar = false;  // otherwise progress is a plain line now and then
};

// Reads the HF_* variables and the token file as huggingface_hub does. Throws HubError.
HubSettings settings_from_environment();

}  // namespace outrider::hub
