// The file of --kl-divergence-base, in llama-perplexity's format: "_logits_"; the chunk's length, the vocabulary's size
// and the number of chunks as 32-bit numbers; the text's tokens; and a saved row for each scored position.
#pragma once

#include <filesystem>
#include <string>

#include "engine/formats/input_file.h"
#include "engine/formats/output_file.h"
#include "engine/quality/chunked_text.h"

namespace outrider::engine {

// Throws ModelError, naming the file.
class BaseLogits {
 public:
  explicit BaseLogits(const std::filesystem::path& path);

  [[nodiscard]] const ChunkedText& text() const { return text_; }
  void check_vocabulary(int vocab_size) const;
  // Rows count through all chunks.
  [[nodiscard]] std::string read_rows(size_t first_row, size_t num_rows) const;
  [[noreturn]] void refuse(const std::string& cause) const;

 private:
  void read_header();

  std::filesystem::path path_;
  std::unique_ptr<InputFile> file_;
  ChunkedText text_;
  int vocab_size_ = 0;
};

// With its header written. The rows follow in order.
std::unique_ptr<OutputFile> create_base_logits(const std::filesystem::path& path, const ChunkedText& text,
                                               int vocab_size);

}  // namespace outrider::engine
