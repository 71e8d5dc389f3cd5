#include "server/chat/argument_reader.h"

#include "server/chat/form.h"
#include "server/chat/json_scanner.h"

namespace outrider::server::chat {
namespace {

class JsonReader : public ArgumentReader {
 public:
  Status read(char byte) override {
    if (scanner_.depth() == 0 && is_space(byte)) return Status::kMore;
    if (scanner_.depth() == 0 && byte != '{') return Status::kFailed;
    // Models often leave the line breaks of a long string unescaped.
    const bool is_control = static_cast<unsigned char>(byte) < 0x20;
    return scanner_.is_in_string() && is_control ? put_escaped({&byte, 1}) : put({&byte, 1});
  }

  [[nodiscard]] bool is_under_way() const override { return scanner_.max_members() > 0; }

 protected:
  Status put(std::string_view json) {
    if (!scanner_.push(json)) return Status::kFailed;
    json_ += json;
    return scanner_.is_complete() ? Status::kDone : Status::kMore;
  }

  Status put_escaped(std::string_view text) {
    std::string escaped;
    for (const char byte : text) append_escaped(escaped, byte);
    return put(escaped);
  }

  JsonScanner scanner_;
};

// JSON with bare keys, whose opening bracket has been read: gemma's {k:<|"|>text<|"|>}, or Python's (k="text").
class BareKeyReader final : public JsonReader {
 public:
  explicit BareKeyReader(char closer) : closer_(closer) { put("{"); }

  Status read(char byte) override {
    if (mode_ == Mode::kKey) return read_key(byte);
    if (mode_ == Mode::kRawString || (mode_ == Mode::kJson && !held_.empty())) return read_quote(byte);
    if (mode_ == Mode::kWord) {
      if (is_letter(byte)) return hold(byte);
      mode_ = Mode::kJson;
      if (put(from_python_word(std::exchange(held_, {}))) == Status::kFailed) return Status::kFailed;
    }
    if (scanner_.is_in_string() || is_space(byte) || byte == '"') return JsonReader::read(byte);
    if (byte == '<') return hold(byte);
    if (byte == '}' || (byte == closer_ && scanner_.depth() == 1)) return put("}");
    if (scanner_.expects_key()) {
      mode_ = Mode::kKey;
      return read_key(byte);
    }
    if (!scanner_.expects_value() || !is_letter(byte)) return JsonReader::read(byte);
    mode_ = Mode::kWord;
    return hold(byte);
  }

 private:
  enum class Mode : uint8_t { kJson, kKey, kWord, kRawString };
  static constexpr std::string_view kQuote = "<|\"|>";

  static bool is_letter(char byte) { return (byte >= 'a' && byte <= 'z') || (byte >= 'A' && byte <= 'Z'); }

  Status hold(char byte) {
    held_ += byte;
    return held_.size() > kMaxMarkerBytes ? Status::kFailed : Status::kMore;
  }

  Status read_key(char byte) {
    if (byte != (closer_ == ')' ? '=' : ':')) return byte == closer_ ? Status::kFailed : hold(byte);
    mode_ = Mode::kJson;
    while (!held_.empty() && is_space(held_.back())) held_.pop_back();
    put("\"");
    put_escaped(std::exchange(held_, {}));
    return put("\":");
  }

  // What is held is the start of a kQuote.
  Status read_quote(char byte) {
    held_ += byte;
    if (held_ == kQuote) {
      held_.clear();
      mode_ = mode_ == Mode::kRawString ? Mode::kJson : Mode::kRawString;
      return put("\"");
    }
    if (kQuote.starts_with(held_)) return Status::kMore;
    if (mode_ != Mode::kRawString) return Status::kFailed;
    if (byte == kQuote[0]) held_.pop_back();
    return put_escaped(std::exchange(held_, byte == kQuote[0] ? "<" : ""));
  }

  char closer_;
  Mode mode_ = Mode::kJson;
  std::string held_;
};

// A JSON object, or else code to the end of the reply, which becomes the tool's one argument.
class CodeReader final : public JsonReader {
 public:
  explicit CodeReader(const Tool& tool)
      : parameter_(tool.parameter_types.size() == 1 ? tool.parameter_types.begin()->first : "code") {}

  Status read(char byte) override {
    if (!is_code_ && scanner_.depth() == 0 && byte != '{') {
      is_code_ = true;
      put("{\"");
      put_escaped(parameter_);
      put("\":\"");
    }
    return is_code_ ? put_escaped({&byte, 1}) : JsonReader::read(byte);
  }

  bool finish() override { return is_code_ && put("\"}") == Status::kDone; }

 private:
  std::string parameter_;
  bool is_code_ = false;
};

}  // namespace

std::unique_ptr<ArgumentReader> make_argument_reader(Marker::Body body, const Tool* tool) {
  switch (body) {
    case Marker::Body::kJson:
      return std::make_unique<JsonReader>();
    case Marker::Body::kXml:
      return make_xml_reader(*tool);
    case Marker::Body::kGemma:
      return std::make_unique<BareKeyReader>('}');
    case Marker::Body::kKeywords:
      return std::make_unique<BareKeyReader>(')');
    case Marker::Body::kCode:
      return std::make_unique<CodeReader>(*tool);
    case Marker::Body::kEmpty:
      break;
  }
  return nullptr;
}

std::string_view from_python_word(std::string_view word) {
  if (word == "True") return "true";
  if (word == "False") return "false";
  return word == "None" ? "null" : word;
}

}  // namespace outrider::server::chat
