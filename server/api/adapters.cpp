#include "server/api/adapters.h"

#include <nlohmann/json.hpp>

#include "config/adapter_limits.h"
#include "engine/formats/gguf_model.h"
#include "server/api/routes.h"

namespace outrider::server::api {

Adapters::Adapters(const std::vector<config::AdapterSetting>& settings, bool are_applied) {
  for (const config::AdapterSetting& setting : settings) {
    Entry entry{setting.path.string()};
    if (std::filesystem::is_regular_file(setting.path)) {
      const auto file = engine::open_gguf_model(setting.path);
      entry.task_name = file->metadata().text("adapter.lora.task_name").value_or("");
      entry.prompt_prefix = file->metadata().text("adapter.lora.prompt_prefix").value_or("");
    }
    entries_.push_back(std::move(entry));
    own_scales_.push_back(are_applied ? setting.scale : 0);
  }
}

std::vector<float> Adapters::read_scales(const Field& list) const {
  std::vector<float> scales(entries_.size());
  for (const Field item : list) {
    if (entries_.empty()) list.refuse("names an adapter, but the server was started without --lora");
    const int64_t id = item["id"].integer(0, std::ssize(entries_) - 1);
    scales[id] = item["scale"].number_or(0, -config::kMaxAdapterScale, config::kMaxAdapterScale);
  }
  return scales;
}

std::vector<float> Adapters::scales_for(const Field& body) const {
  const Field list = body["lora"];
  return list && list.array_size() > 0 ? read_scales(list) : own_scales();
}

std::vector<float> Adapters::own_scales() const {
  const std::scoped_lock lock(mutex_);
  return own_scales_;
}

void Adapters::set_own_scales(std::vector<float> scales) {
  const std::scoped_lock lock(mutex_);
  own_scales_ = std::move(scales);
}

Json Adapters::describe() const {
  const std::vector<float> scales = own_scales();
  Json list = Json::array();
  for (size_t id = 0; id < entries_.size(); ++id) {
    list.push_back({{"id", id},
                    {"path", entries_[id].path},
                    {"scale", scales[id]},
                    {"task_name", entries_[id].task_name},
                    {"prompt_prefix", entries_[id].prompt_prefix}});
  }
  return list;
}

http::Reply get_lora_adapters(const Call& call) { return json_response(call.service.adapters->describe()); }

http::Reply post_lora_adapters(const Call& call) {
  Adapters& adapters = *call.service.adapters;
  adapters.set_own_scales(adapters.read_scales(call.body));
  return json_response({{"success", true}});
}

}  // namespace outrider::server::api
