#include "server/api/json.h"

#include <nlohmann/json.hpp>
#include <unordered_map>
#include <vector>

#include "server/api/error.h"

namespace outrider::server::api {
namespace {

// The library's own builder has no limits, and searches an ordered object for every key that it adds.
class Builder final : public nlohmann::json_sax<Json> {
 public:
  explicit Builder(Json& root) : root_(root) {}

  bool null() override { return add(nullptr); }
  bool boolean(bool value) override { return add(value); }
  bool number_integer(int64_t value) override { return add(value); }
  bool number_unsigned(uint64_t value) override { return add(value); }
  bool number_float(double value, const std::string& /*text*/) override { return add(value); }
  bool string(std::string& value) override { return add(std::move(value)); }
  bool binary(binary_t& /*value*/) override { return false; }
  bool start_object(size_t /*size*/) override { return open(); }
  bool start_array(size_t /*size*/) override { return open(); }

  bool key(std::string& name) override {
    Container& object = open_.back();
    const auto [entry, is_new] = object.positions.try_emplace(name, object.values.size());
    if (is_new) {
      object.keys.push_back(std::move(name));
      object.values.emplace_back();
    }
    object.next = entry->second;
    return true;
  }

  bool end_object() override {
    Container& object = open_.back();
    Json::object_t members;
    members.reserve(object.keys.size());
    for (size_t i = 0; i < object.keys.size(); ++i) {
      members.emplace_back(std::move(object.keys[i]), std::move(object.values[i]));
    }
    return close(std::move(members));
  }

  bool end_array() override { return close(std::move(open_.back().values)); }

  bool parse_error(size_t /*position*/, const std::string& /*token*/, const Json::exception& error) override {
    std::string_view cause = error.what();  // "[json.exception...] cause; last read: '<any amount of the body>'"
    cause = cause.substr(0, std::min<size_t>(cause.find("; last read"), 300)).substr(cause.find(' ') + 1);
    throw ApiError(400, "The request is not valid JSON: " + std::string(cause));
  }

 private:
  struct Container {
    Json::array_t values;
    std::vector<std::string> keys;  // the rest is for an object, where a repeated key has its last value
    std::unordered_map<std::string, size_t> positions;
    size_t next = 0;
  };

  bool open() {
    if (open_.size() == kMaxJsonDepth) {
      throw ApiError(400, "The JSON is nested more than " + std::to_string(kMaxJsonDepth) + " levels deep");
    }
    open_.emplace_back();
    return true;
  }

  bool close(Json value) {
    open_.pop_back();
    return add(std::move(value));
  }

  bool add(Json value) {
    if (++num_values_ > kMaxJsonValues) {
      throw ApiError(400, "The JSON holds more than " + std::to_string(kMaxJsonValues) + " values");
    }
    if (open_.empty()) {
      root_ = std::move(value);
    } else if (Container& parent = open_.back(); parent.keys.empty()) {
      parent.values.push_back(std::move(value));
    } else {
      parent.values[parent.next] = std::move(value);
    }
    return true;
  }

  Json& root_;
  std::vector<Container> open_;
  size_t num_values_ = 0;
};

}  // namespace

Json parse_json(std::string_view text) {
  // The library takes a NUL for the end of the text, and would ignore what follows.
  if (text.find('\0') != std::string_view::npos)
    throw ApiError(400, "The request is not valid JSON: it holds a NUL byte");
  Json root;
  Builder builder(root);
  nlohmann::json_sax<Json>* events = &builder;
  Json::sax_parse(text, events);
  return root;
}

Json object_or_empty(std::string_view text) {
  try {
    Json value = parse_json(text);
    return value.is_object() ? std::move(value) : Json::object();
  } catch (const ApiError&) {
    return Json::object();
  }
}

std::string to_text(const Json& value) { return value.dump(-1, ' ', false, Json::error_handler_t::replace); }

http::Response json_response(const Json& value) { return {.body = to_text(value)}; }

void append_json_event(std::string& events, const Json& value) { http::append_event(events, to_text(value)); }

void append_named_event(std::string& events, const Json& value) {
  events.append("event: ").append(value.at("type").get_ref<const std::string&>()).append("\n");
  append_json_event(events, value);
}

}  // namespace outrider::server::api
