// Scores a model on a text, and saves its logits or compares them with saved ones.
#pragma once

#include <filesystem>
#include <functional>
#include <span>

#include "engine/quality/base_logits.h"
#include "kernels/tools/logit_rows.h"

namespace outrider::engine {

struct LoadedModel;

struct Evaluation {
  ChunkedText text;
  const BaseLogits* base = nullptr;  // to compare with; the text is then its own, or a start of that
  std::filesystem::path save_path;   // or empty; not beside a base
  int num_threads = 0;
  std::function<void(std::span<const kernels::RowScore>)> on_chunk;  // with the chunk's scores
};

// The model's context holds a chunk. Throws std::runtime_error, also for logits that are not finite.
void evaluate(LoadedModel& model, const Evaluation& evaluation);

}  // namespace outrider::engine
