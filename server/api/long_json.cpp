#include "server/api/long_json.h"

#include <nlohmann/json.hpp>
#include <utility>

namespace outrider::server::api {

// No JSON text gives a binary value, so nothing that a client wrote can pass for a list.
Json LongJson::put_off(JsonList list) {
  lists_.push_back(std::move(list));
  return Json::binary({}, lists_.size() - 1);
}

void LongJson::set_document(const Json& document) {
  stretches_.push_back({.text = lists_.empty() ? to_text(document) : ""});
  if (!lists_.empty()) add(document);
}

void LongJson::add(const Json& value) {
  const auto append = [this](const std::string& text) { stretches_.back().text += text; };
  if (value.is_binary()) {
    append("[");
    stretches_.back().list = lists_.at(value.get_binary().subtype());
    stretches_.push_back({.text = "]"});
    return;
  }
  if (!value.is_structured()) return append(to_text(value));
  append(value.is_array() ? "[" : "{");
  for (auto member = value.begin(); member != value.end(); ++member) {
    if (member != value.begin()) append(",");
    if (value.is_object()) append(to_text(member.key()) + ':');
    add(*member);
  }
  append(value.is_array() ? "]" : "}");
}

bool LongJson::write(std::string& text, size_t max_bytes) {
  while (!stretches_.empty() && text.size() < max_bytes) {
    Stretch& next = stretches_.front();
    if (next.num_written_bytes < next.text.size()) {
      const std::string_view part = std::string_view(next.text).substr(next.num_written_bytes, max_bytes - text.size());
      text += part;
      next.num_written_bytes += part.size();
    } else if (next.num_written_entries < next.list.size) {
      if (next.num_written_entries > 0) text += ',';
      text += to_text(next.list.entry(next.num_written_entries++));
    } else {
      stretches_.pop_front();
    }
  }
  return stretches_.empty();
}

Json list_json(LongJson* body, JsonList list) {
  if (body != nullptr && list.size > 0) return body->put_off(std::move(list));
  Json entries = Json::array();
  for (size_t i = 0; i < list.size; ++i) entries.push_back(list.entry(i));
  return entries;
}

}  // namespace outrider::server::api
