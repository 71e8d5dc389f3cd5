#include "engine/quality/base_logits.h"

#include <algorithm>
#include <cstring>

#include "engine/concat.h"
#include "kernels/tools/logit_rows.h"

namespace outrider::engine {
namespace {

constexpr std::string_view kLogitsMagic = "_logits_";

struct LogitsCounts {
  int32_t chunk_tokens = 0;
  int32_t vocab_size = 0;
  int32_t num_chunks = 0;
};

constexpr size_t kTokensOffset = kLogitsMagic.size() + sizeof(LogitsCounts);

size_t rows_offset(const ChunkedText& text) { return kTokensOffset + text.tokens.size() * sizeof(TokenId); }

// With its tokens.
uint64_t chunk_bytes(const ChunkedText& text, int vocab_size) {
  return text.chunk_tokens * sizeof(TokenId) + text.scored_per_chunk() * kernels::saved_row_bytes(vocab_size);
}

}  // namespace

BaseLogits::BaseLogits(const std::filesystem::path& path) : path_(path) {
  try {
    file_ = std::make_unique<InputFile>(path);
    read_header();
  } catch (const ModelError& error) {
    refuse(error.what());
  }
}

void BaseLogits::read_header() {
  if (file_->num_bytes() < kTokensOffset || file_->read(0, kLogitsMagic.size()) != kLogitsMagic) {
    throw ModelError("it does not hold base logits; --kl-divergence-base without --kl-divergence makes such a file");
  }
  LogitsCounts counts;
  std::memcpy(&counts, file_->read(kLogitsMagic.size(), sizeof counts).data(), sizeof counts);
  if (counts.chunk_tokens < kMinChunkTokens || counts.vocab_size < 1 || counts.num_chunks < 1) {
    throw ModelError("its header is damaged");
  }
  text_.chunk_tokens = counts.chunk_tokens;
  vocab_size_ = counts.vocab_size;
  if ((file_->num_bytes() - kTokensOffset) / counts.num_chunks < chunk_bytes(text_, vocab_size_)) {
    throw ModelError(concat("it is cut off or damaged: it is too short for its ", counts.num_chunks, " chunks"));
  }
  text_.tokens.resize(static_cast<size_t>(counts.num_chunks) * counts.chunk_tokens);
  const std::string stored = file_->read(kTokensOffset, text_.tokens.size() * sizeof(TokenId));
  std::memcpy(text_.tokens.data(), stored.data(), stored.size());
  if (std::ranges::any_of(text_.tokens, [this](TokenId token) { return token < 0 || token >= vocab_size_; })) {
    throw ModelError("it is damaged: a token lies outside the vocabulary");
  }
}

void BaseLogits::check_vocabulary(int vocab_size) const {
  if (vocab_size == vocab_size_) return;
  refuse(concat("it comes from a model with ", vocab_size_, " tokens, but this one has ", vocab_size));
}

std::string BaseLogits::read_rows(size_t first_row, size_t num_rows) const {
  const size_t row_bytes = kernels::saved_row_bytes(vocab_size_);
  try {
    return file_->read(rows_offset(text_) + first_row * row_bytes, num_rows * row_bytes);
  } catch (const ModelError& error) {
    refuse(error.what());
  }
}

void BaseLogits::refuse(const std::string& cause) const { throw ModelError(path_.string() + ": " + cause); }

std::unique_ptr<OutputFile> create_base_logits(const std::filesystem::path& path, const ChunkedText& text,
                                               int vocab_size) {
  auto file = std::make_unique<OutputFile>(path, kLogitsMagic,
                                           kTokensOffset + text.num_chunks() * chunk_bytes(text, vocab_size));
  const LogitsCounts counts{text.chunk_tokens, vocab_size, text.num_chunks()};
  file->write(kLogitsMagic);
  file->write(std::as_bytes(std::span(&counts, 1)));
  file->write(std::as_bytes(std::span(text.tokens)));
  return file;
}

}  // namespace outrider::engine
