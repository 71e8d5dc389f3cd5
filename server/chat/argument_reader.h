// Turns a call's arguments, in any notation, into a JSON object as their bytes arrive.
#pragma once

#include <cstdint>
#include <memory>
#include <string>
#include <string_view>
#include <utility>

#include "server/chat/reply_plan.h"

namespace outrider::server::chat {

class ArgumentReader {
 public:
  enum class Status : uint8_t { kMore, kDone, kFailed };

  ArgumentReader() = default;
  ArgumentReader(const ArgumentReader&) = delete;
  ArgumentReader& operator=(const ArgumentReader&) = delete;
  virtual ~ArgumentReader() = default;

  // Not to be called again after kDone or kFailed.
  virtual Status read(char byte) = 0;
  // Whether the arguments are complete if the reply ends here.
  virtual bool finish() { return false; }
  // Whether a first argument has begun as it should.
  [[nodiscard]] virtual bool is_under_way() const = 0;

  // The JSON that has become certain since the last call.
  [[nodiscard]] std::string take() { return std::exchange(json_, {}); }

 protected:
  std::string json_;
};

// Null for Body::kEmpty. The tool must outlive the reader, and may be null only for JSON.
[[nodiscard]] std::unique_ptr<ArgumentReader> make_argument_reader(Marker::Body body, const Tool* tool);
[[nodiscard]] std::unique_ptr<ArgumentReader> make_xml_reader(const Tool& tool);

// JSON's word for Python's True, False or None, as templates print them. Any other text stays as it is.
[[nodiscard]] std::string_view from_python_word(std::string_view word);

}  // namespace outrider::server::chat
