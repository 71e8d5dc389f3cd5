// The scales of the model's adapters: the server's own, and a request's.
#pragma once

#include <mutex>
#include <string>
#include <vector>

#include "config/model_settings.h"
#include "server/api/field.h"

namespace outrider::server::api {

// Safe to use from any thread. Scales come one for each adapter.
class Adapters {
 public:
  Adapters(const std::vector<config::AdapterSetting>& settings, bool are_applied);

  // A list of {id, scale}; the adapters that it leaves out get 0.
  [[nodiscard]] std::vector<float> read_scales(const Field& list) const;
  // From a request's `lora`, or the server's own if that is absent or empty.
  [[nodiscard]] std::vector<float> scales_for(const Field& body) const;
  [[nodiscard]] std::vector<float> own_scales() const;
  void set_own_scales(std::vector<float> scales);
  [[nodiscard]] Json describe() const;

 private:
  struct Entry {
    std::string path;
    std::string task_name;
    std::string prompt_prefix;
  };

  std::vector<Entry> entries_;
  mutable std::mutex mutex_;
  std::vector<float> own_scales_;
};

}  // namespace outrider::server::api
