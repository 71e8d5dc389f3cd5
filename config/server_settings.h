// What the operator chooses about the HTTP server.
#pragma once

#include <string>
#include <vector>

namespace outrider::config {

struct ServerSettings {
  std::string host = "127.0.0.1";
  int port = 8080;                    // 0 takes any free one
  std::vector<std::string> api_keys;  // none leaves the API open
  std::vector<std::string> aliases;   // the first is the model's id in replies
  bool metrics = false;
};

}  // namespace outrider::config
