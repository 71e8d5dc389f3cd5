#include "engine/quality/evaluation.h"

#include <cmath>

#include "engine/concat.h"
#include "engine/loaded_model.h"
#include "engine/quality/chunk_runner.h"
#include "kernels/host/thread_pool.h"

namespace outrider::engine {
namespace {

class Evaluator {
 public:
  Evaluator(LoadedModel& model, const Evaluation& evaluation)
      : evaluation_(evaluation),
        text_(evaluation.text),
        vocab_size_(model.description.vocab_size),
        bos_(model.tokenizer.adds_bos() ? model.tokenizer.bos() : std::nullopt),
        runner_(model, text_.chunk_tokens),
        pool_(evaluation.num_threads),
        scores_(text_.scored_per_chunk()) {
    if (evaluation.base != nullptr) evaluation.base->check_vocabulary(vocab_size_);
    if (!evaluation.save_path.empty()) saved_ = create_base_logits(evaluation.save_path, text_, vocab_size_);
  }

  void run() {
    for (int chunk = 0; chunk < text_.num_chunks(); ++chunk) {
      std::vector<TokenId> inputs(text_.chunk(chunk).begin(), text_.chunk(chunk).end() - 1);
      if (bos_) inputs.front() = *bos_;
      runner_.run(inputs, text_.first_scored_position(),
                  [&](int position, std::span<const float> logits) { score(chunk, position, logits); });
      evaluation_.on_chunk(scores_);
    }
    if (saved_) saved_->commit();
  }

 private:
  void score(int chunk, int first_position, std::span<const float> logits) {
    const BaseLogits* base = evaluation_.base;
    const size_t num_rows = logits.size() / vocab_size_;
    const size_t row_bytes = kernels::saved_row_bytes(vocab_size_);
    const int first_score = first_position - text_.first_scored_position();
    std::string rows = base != nullptr ? base->read_rows(chunk * scores_.size() + first_score, num_rows)
                                       : std::string(num_rows * row_bytes, '\0');
    pool_.for_each(static_cast<int>(num_rows), [&](int index) {
      const kernels::LogitRow row(logits.subspan(static_cast<size_t>(index) * vocab_size_, vocab_size_));
      if (!row.is_finite()) throw std::runtime_error(concat("the logits are not finite in chunk ", chunk + 1));
      const TokenId next = text_.chunk(chunk)[first_position + index + 1];
      auto* saved_row = reinterpret_cast<std::byte*>(&rows[index * row_bytes]);
      const kernels::RowScore result = base != nullptr ? row.compare(next, saved_row) : row.score(next);
      if (base != nullptr && !std::isfinite(result.base_loss + result.divergence)) {
        base->refuse(concat("it is damaged in chunk ", chunk + 1));
      }
      scores_[first_score + index] = result;
      if (saved_) row.save(saved_row);
    });
    if (saved_) saved_->write(rows);
  }

  const Evaluation& evaluation_;
  const ChunkedText& text_;
  int vocab_size_;
  std::optional<TokenId> bos_;  // it takes the place of each chunk's first token
  ChunkRunner runner_;
  kernels::ThreadPool pool_;
  std::vector<kernels::RowScore> scores_;
  std::unique_ptr<OutputFile> saved_;
};

}  // namespace

void evaluate(LoadedModel& model, const Evaluation& evaluation) { Evaluator(model, evaluation).run(); }

}  // namespace outrider::engine
