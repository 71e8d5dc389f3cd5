// BERT, RoBERTa and XLM-R.
//
// Their blocks are post-norm: x = LN(x + block(x)). Here each norm counts as the start of the stage that follows it,
// so the layers are described and placed as a decoder's are, and the stream between two sites is one before its norm.
#pragma once

#include "engine/models/header_reader.h"
#include "engine/models/layer_runner.h"
#include "kernels/encoder_ops.h"

namespace outrider::engine {

// The model has its width, vocabulary and context; this adds the rest.
void describe_bert(const ModelFile& file, HeaderReader& header);

// The op that begins each stage of an encoder but the embedding's.
kernels::LayerNormOp encoder_norm(const ModelDescription& model, const Weights& weights, const StepBuffers& buffers,
                                  int stage);

}  // namespace outrider::engine
