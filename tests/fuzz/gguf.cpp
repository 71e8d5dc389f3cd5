// Input: a GGUF file.
#include "tests/fuzz/model_checks.h"
#include "tests/temp_folder.h"

void outrider::fuzz::try_input(std::string_view input) {
  static const test::TempFolder folder;
  const auto path = folder.write("model.gguf", std::string(input));
  use_model(path);
  // Again with zeros for weights, so that an input need hold only a header.
  std::filesystem::resize_file(path, input.size() + (size_t{1} << 20U));
  use_model(path);
}
