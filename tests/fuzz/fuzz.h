// What the fuzz targets share. Each catches only the exceptions that its parser promises; any other is a finding.
#pragma once

#include <algorithm>
#include <array>
#include <cstdint>
#include <cstdio>
#include <cstdlib>
#include <string>
#include <string_view>

namespace outrider::fuzz {

// Each target defines it.
void try_input(std::string_view input);

// An input holds several texts, with this between them. Those that it lacks are empty.
template <size_t kNumParts>
std::array<std::string, kNumParts> split(std::string_view input) {
  constexpr std::string_view kSeparator = "\n#PART\n";
  std::array<std::string, kNumParts> parts;
  for (std::string& part : parts) {
    part = input.substr(0, input.find(kSeparator));
    input.remove_prefix(std::min(input.size(), part.size() + kSeparator.size()));
  }
  return parts;
}

inline void require(bool holds, const char* promise) {
  if (holds) return;
  std::fprintf(stderr, "broken promise: %s\n", promise);
  std::abort();
}

}  // namespace outrider::fuzz

// A target is one source file, so this is defined once in each program.
extern "C" int LLVMFuzzerTestOneInput(const uint8_t* bytes, size_t num_bytes) {
  outrider::fuzz::try_input({reinterpret_cast<const char*>(bytes), num_bytes});
  return 0;
}
