// Input: config.json, a safetensors header, an index or nothing, and the bytes of the tensors.
#include "tests/fuzz/model_checks.h"
#include "tests/temp_folder.h"

void outrider::fuzz::try_input(std::string_view input) {
  const auto [config, header, index, data] = split<4>(input);
  const test::TempFolder folder;
  folder.write("config.json", config);
  folder.write("tokenizer.json", R"({"pre_tokenizer": {"type": "ByteLevel"},
                                     "model": {"type": "BPE", "vocab": {"a": 0, "b": 1}, "merges": []}})");
  if (!index.empty()) folder.write("model.safetensors.index.json", index);
  // Without a header, the last part is the whole file, its length field included.
  const uint64_t header_bytes = header.size();
  const std::string length(reinterpret_cast<const char*>(&header_bytes), header.empty() ? 0 : sizeof header_bytes);
  folder.write(index.empty() ? "model.safetensors" : "a.safetensors", length + header + data);
  use_model(folder.path());
}
