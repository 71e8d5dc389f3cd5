// Arguments as <parameter=KEY>\nVALUE\n</parameter>, up to </function>. Only the schema tells 12 from "12".
#include <algorithm>

#include "server/chat/argument_reader.h"
#include "server/chat/form.h"
#include "server/chat/json_scanner.h"

namespace outrider::server::chat {
namespace {

constexpr std::string_view kParameterClosing = "</parameter>";

JsonTypes type_that_begins_with(char byte) {
  switch (byte) {
    case 'n':
      return kNullType;
    case 't':
    case 'f':
      return kBooleanType;
    case '"':
      return kStringType;
    case '[':
      return kArrayType;
    case '{':
      return kObjectType;
    default:
      return kNumberType;
  }
}

std::string_view without_outer_space(std::string_view text) {
  while (!text.empty() && is_space(text.front())) text.remove_prefix(1);
  while (!text.empty() && is_space(text.back())) text.remove_suffix(1);
  return text;
}

// One value. It is held for as long as it may be JSON of a type that the schema allows, and otherwise is a string.
class XmlValue {
 public:
  explicit XmlValue(JsonTypes types = kAnyType) : types_(types) {}

  void add(char byte, std::string& json) {
    if (is_string_) return append_escaped(json, byte);
    held_ += byte;
    const bool may_be_json = scanner_.push(byte);
    if (types_ == kStringType || (!may_be_json && held_.size() > kMaxWordBytes)) begin_string(json);
  }

  void finish(std::string& json) {
    if (!is_string_) {
      const std::string_view value = from_python_word(without_outer_space(held_));
      JsonScanner whole;
      if (whole.push(value) && whole.push(' ') && whole.is_complete() && is_meant_as_json(value)) {
        json += value;
        return;
      }
      begin_string(json);
    }
    json += '"';
  }

 private:
  static constexpr size_t kMaxWordBytes = 16;  // for Python's False, with room for white space

  [[nodiscard]] bool is_meant_as_json(std::string_view value) const {
    return (types_ & kStringType) == 0 || (types_ & ~kStringType & type_that_begins_with(value[0])) != 0;
  }

  void begin_string(std::string& json) {
    is_string_ = true;
    json += '"';
    for (const char byte : std::exchange(held_, {})) append_escaped(json, byte);
  }

  JsonTypes types_;
  bool is_string_ = false;
  std::string held_;
  JsonScanner scanner_;
};

class XmlReader final : public ArgumentReader {
 public:
  explicit XmlReader(const Tool& tool) : tool_(tool) { json_ = "{"; }

  Status read(char byte) override {
    if (part_ == Part::kValueStart) {
      part_ = Part::kValue;
      is_framed_ = byte == '\n';
      if (is_framed_) return Status::kMore;
    }
    held_ += byte;
    if (part_ == Part::kKey) return read_key();
    return part_ == Part::kFirstTag ? read_first_tag() : read_value();
  }

  [[nodiscard]] bool is_under_way() const override { return num_parameters_ > 0; }

 private:
  enum class Part : uint8_t { kFirstTag, kKey, kValueStart, kValue };
  using Fit = FormMatch::Status;

  // How the text fits the tag that comes before a parameter or after the last.
  static Fit fit_tag(std::string_view text) {
    return std::max(match_form("^<parameter=", text).status, match_form("^</function>", text).status);
  }

  // What is held ends with one of those tags.
  Status follow_tag() {
    part_ = Part::kKey;
    if (std::exchange(held_, {}).back() == '=') return Status::kMore;
    json_ += '}';
    return Status::kDone;
  }

  Status read_first_tag() {
    const Fit fit = fit_tag(held_);
    if (fit == Fit::kFull) return follow_tag();
    return fit == Fit::kPartial ? Status::kMore : Status::kFailed;
  }

  Status read_key() {
    if (held_.back() != '>') return held_.back() == '\n' ? Status::kFailed : Status::kMore;
    held_.pop_back();
    json_ += num_parameters_++ == 0 ? "\"" : ",\"";
    for (const char byte : held_) append_escaped(json_, byte);
    json_ += "\":";
    const auto types = tool_.parameter_types.find(held_);
    value_ = XmlValue(types == tool_.parameter_types.end() ? kAnyType : types->second);
    held_.clear();
    part_ = Part::kValueStart;
    return Status::kMore;
  }

  // Values are not escaped, so a closing tag counts only in its frame, and with the next tag after it.
  [[nodiscard]] Fit fit_value_end(std::string_view text) const {
    if (text.starts_with('\n')) {
      text.remove_prefix(1);
    } else if (is_framed_) {
      return Fit::kNone;
    }
    const Fit fit = match_form(kParameterClosing, text).status;
    return fit == Fit::kFull ? fit_tag(text.substr(kParameterClosing.size())) : fit;
  }

  Status read_value() {
    for (; !held_.empty(); held_.erase(0, 1)) {
      const Fit fit = fit_value_end(held_);
      if (fit == Fit::kPartial) break;
      if (fit == Fit::kFull) {
        value_.finish(json_);
        return follow_tag();
      }
      value_.add(held_[0], json_);
    }
    return Status::kMore;
  }

  const Tool& tool_;
  Part part_ = Part::kFirstTag;
  std::string held_;
  int num_parameters_ = 0;
  bool is_framed_ = false;  // the value began with a line break
  XmlValue value_;
};

}  // namespace

std::unique_ptr<ArgumentReader> make_xml_reader(const Tool& tool) { return std::make_unique<XmlReader>(tool); }

}  // namespace outrider::server::chat
