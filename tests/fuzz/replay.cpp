// Stands in for libFuzzer's main, so that a finding can be replayed in any build.
#include <cstdint>
#include <cstdio>
#include <filesystem>
#include <string>

#include "tests/temp_folder.h"

extern "C" int LLVMFuzzerTestOneInput(const uint8_t* bytes, size_t num_bytes);

int main(int argc, char** argv) {
  for (int i = 1; i < argc; ++i) {
    if (!std::filesystem::is_regular_file(argv[i])) {
      std::fprintf(stderr, "%s is not a file\n", argv[i]);
      return 1;
    }
    const std::string input = outrider::test::read_file(argv[i]);
    LLVMFuzzerTestOneInput(reinterpret_cast<const uint8_t*>(input.data()), input.size());
  }
  std::printf("replayed %d inputs\n", argc - 1);
}
