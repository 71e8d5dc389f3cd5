#include "engine/text/text_stream.h"

#include <random>

#include "engine/text/utf8.h"
#include "tests/catch.h"

namespace outrider::engine {
namespace {

using Strings = std::vector<std::string>;

TEST_CASE("invalid UTF-8 is replaced as Python replaces it") {
  CHECK(is_valid_utf8("a\u00e9\ud7ff\U0010ffff"));
  for (const char* bytes : {"\x80", "\xC0\x80", "\xE0\x9F\xBF", "\xED\xA0\x80", "\xF4\x90\x80\x80", "\xF5", "a\xC3"}) {
    CHECK_FALSE(is_valid_utf8(bytes));
  }
  CHECK(replace_invalid_utf8("\xF0\x9F\x98z\xED\xA0\x80é\xE4\xB8") == "\ufffdz\ufffd\ufffd\ufffdé\ufffd");
}

TEST_CASE("a character is held until it is whole") {
  TextStream stream;
  CHECK(stream.push("a\xF0\x9F") == "a");
  CHECK(stream.push("\x98").empty());
  CHECK(stream.push("\x80\xE4") == "😀");
  CHECK(stream.push("z\xE4") == "\ufffdz");
  CHECK(stream.finish() == "\ufffd");
}

TEST_CASE("what may begin a stop string is held, and released if it does not") {
  TextStream stream(Strings{"END", ""});
  CHECK(stream.push("aE") == "a");
  CHECK(stream.push("N").empty());
  CHECK(stream.push("EN") == "EN");
  CHECK(stream.finish() == "EN");
  CHECK_FALSE(stream.matched_stop());
}

TEST_CASE("a stop string ends the text") {
  TextStream stream(Strings{"ab", "aab", "xaabc"});
  CHECK(stream.push("xa").empty());
  CHECK(stream.push("abcd") == "x");
  CHECK(stream.matched_stop() == "aab");
  CHECK(stream.push("more").empty());
  CHECK(stream.finish().empty());
}

TEST_CASE("the streamed text does not depend on how the bytes are cut") {
  std::mt19937 random(1);
  const auto draw = [&](size_t max_parts, size_t num_kinds) {
    std::string text;
    for (size_t n = 1 + random() % max_parts; n > 0; --n)
      text += Strings{"a", "b", "é", "😀", "\xF0\x9F", "\xA9"}[random() % num_kinds];
    return text;
  };
  for (int i = 0; i < 2000; ++i) {
    const std::string stop = draw(4, 3);
    const std::string bytes = draw(30, 6);
    TextStream stream(Strings{stop});
    std::string joined;
    for (size_t begin = 0, size = 0; begin < bytes.size(); begin += size) {
      size = random() % 4;
      const std::string text = stream.push(bytes.substr(begin, size));
      REQUIRE(is_valid_utf8(text));
      joined += text;
    }
    const std::string whole = replace_invalid_utf8(bytes);
    REQUIRE(joined + stream.finish() == whole.substr(0, whole.find(stop)));
    REQUIRE(stream.matched_stop().has_value() == (whole.find(stop) != std::string::npos));
  }
}

}  // namespace
}  // namespace outrider::engine
