// Cuts text into the words within which tokens are merged.
#pragma once

#include <memory>
#include <string>
#include <string_view>
#include <vector>

struct pcre2_real_code_8;

namespace outrider::engine {

class Splitter {
 public:
  // Each pattern cuts the words of the one before into its matches and the gaps between. Throws ModelError.
  explicit Splitter(const std::vector<std::string>& patterns);

  // `text` is valid UTF-8. Throws ModelError if a pattern backtracks without end, as none of the built-in ones does.
  [[nodiscard]] std::vector<std::string_view> split(std::string_view text) const;

 private:
  std::vector<std::shared_ptr<pcre2_real_code_8>> patterns_;
};

}  // namespace outrider::engine
