#include "engine/text/splitter.h"

#define PCRE2_CODE_UNIT_WIDTH 8
#include <pcre2.h>

#include <algorithm>
#include <array>
#include <cstdint>
#include <limits>
#include <new>

#include "engine/formats/metadata.h"
#include "engine/formats/printable.h"

namespace outrider::engine {
namespace {

// One match may step back over the whole text a few times.
constexpr uint64_t kMatchStepsPerByte = 64;
constexpr uint64_t kMinMatchSteps = 1'000'000;

PCRE2_SPTR bytes_of(std::string_view text) { return reinterpret_cast<PCRE2_SPTR>(text.data()); }

std::string describe_error(int code) {
  std::array<PCRE2_UCHAR, 256> message{};
  pcre2_get_error_message(code, message.data(), message.size());
  return reinterpret_cast<const char*>(message.data());
}

// The patterns are written for Oniguruma, whose \s, unlike PCRE2's, leaves out U+180E.
std::string from_oniguruma(std::string_view pattern) {
  std::string result;
  while (!pattern.empty()) {
    const std::string_view unit = pattern.substr(0, pattern[0] == '\\' ? 2 : 1);
    result += unit == R"(\s)" ? R"(\p{White_Space})" : unit == R"(\S)" ? R"(\P{White_Space})" : unit;
    pattern.remove_prefix(unit.size());
  }
  return result;
}

class Search {
 public:
  explicit Search(size_t num_text_bytes) {
    if (!data_ || !context_) throw std::bad_alloc();
    const uint64_t num_steps = kMinMatchSteps + kMatchStepsPerByte * num_text_bytes;
    pcre2_set_match_limit(context_.get(),
                          static_cast<uint32_t>(std::min<uint64_t>(num_steps, std::numeric_limits<uint32_t>::max())));
  }

  void cut(const pcre2_code& pattern, std::string_view text, std::vector<std::string_view>& words) {
    size_t position = 0;
    while (position < text.size()) {
      // Without NO_UTF_CHECK every call would check the rest of the text again.
      const int status = pcre2_match(&pattern, bytes_of(text), text.size(), position,
                                     PCRE2_NO_UTF_CHECK | PCRE2_NOTEMPTY, data_.get(), context_.get());
      if (status == PCRE2_ERROR_NOMATCH) break;
      if (status < 0) throw ModelError("the tokenizer's split pattern failed: " + describe_error(status));
      const PCRE2_SIZE* match = pcre2_get_ovector_pointer(data_.get());
      if (match[0] > position) words.push_back(text.substr(position, match[0] - position));
      words.push_back(text.substr(match[0], match[1] - match[0]));
      position = match[1];
    }
    if (position < text.size()) words.push_back(text.substr(position));
  }

 private:
  std::unique_ptr<pcre2_match_data, decltype(&pcre2_match_data_free)> data_{pcre2_match_data_create(1, nullptr),
                                                                            pcre2_match_data_free};
  std::unique_ptr<pcre2_match_context, decltype(&pcre2_match_context_free)> context_{
      pcre2_match_context_create(nullptr), pcre2_match_context_free};
};

}  // namespace

Splitter::Splitter(const std::vector<std::string>& patterns) {
  for (const std::string& pattern : patterns) {
    const std::string source = from_oniguruma(pattern);
    int error = 0;
    PCRE2_SIZE error_offset = 0;
    patterns_.emplace_back(pcre2_compile(bytes_of(source), source.size(),
                                         PCRE2_UTF | PCRE2_UCP | PCRE2_MULTILINE | PCRE2_NEVER_BACKSLASH_C, &error,
                                         &error_offset, nullptr),
                           pcre2_code_free);
    if (!patterns_.back()) {
      throw ModelError("the tokenizer's split pattern " + printable(pattern) +
                       " is not valid: " + describe_error(error));
    }
    pcre2_jit_compile(patterns_.back().get(), PCRE2_JIT_COMPLETE);  // where this fails, matching is only slower
  }
}

std::vector<std::string_view> Splitter::split(std::string_view text) const {
  std::vector<std::string_view> words{text};
  Search search(text.size());
  for (const auto& pattern : patterns_) {
    std::vector<std::string_view> finer;
    for (const std::string_view word : words) search.cut(*pattern, word, finer);
    words = std::move(finer);
  }
  return words;
}

}  // namespace outrider::engine
