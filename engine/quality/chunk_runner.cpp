#include "engine/quality/chunk_runner.h"

#include <algorithm>

#include "engine/loaded_model.h"

namespace outrider::engine {

ChunkRunner::ChunkRunner(LoadedModel& model, int chunk_tokens) : model_(model), slot_(model.caches.slots.allocate()) {
  for (int page = 0; page < pages_for(chunk_tokens); ++page) pages_.push_back(model.caches.pages.allocate());
}

ChunkRunner::~ChunkRunner() {
  model_.caches.slots.release(slot_);
  for (const int32_t page : pages_) model_.caches.pages.release(page);
}

void ChunkRunner::run(std::span<const TokenId> tokens, int first_output, const OnLogits& on_logits) {
  for (int begin = 0; begin < std::ssize(tokens);) {
    const kernels::StepLayout layout = lay_out(tokens, begin, first_output);
    model_.stepper.begin(layout);
    logits_.resize(layout.output_rows.size() * model_.description.vocab_size);
    if (!logits_.empty()) {
      model_.backend->download(std::as_writable_bytes(std::span(logits_)), model_.decoder.buffers().logits);
    }
    // Only sampling ends a step, and it may overwrite the logits.
    const kernels::SampleRequest greedy{.settings = {.slot = slot_}};
    model_.stepper.sample(std::vector(layout.output_rows.size(), greedy));
    model_.stepper.collect();
    if (!logits_.empty()) on_logits(begin + layout.output_rows.front(), logits_);
    begin += layout.num_rows();
  }
}

kernels::StepLayout ChunkRunner::lay_out(std::span<const TokenId> tokens, int begin, int first_output) const {
  const kernels::StepLimits& limits = model_.plan.limits;
  const int outputs_begin = std::max(begin, first_output);
  const int end =
      std::min({static_cast<int>(tokens.size()), begin + limits.max_rows, outputs_begin + limits.max_outputs});
  kernels::StepLayout layout{.runs = {{.num_rows = end - begin, .first_position = begin, .slot = slot_}},
                             .tokens = {tokens.begin() + begin, tokens.begin() + end},
                             .pages = {pages_.begin(), pages_.begin() + pages_for(end)}};
  for (int position = outputs_begin; position < end; ++position) layout.output_rows.push_back(position - begin);
  const auto& adapters = model_.info.adapters;
  if (std::ranges::any_of(adapters, [](const config::AdapterSetting& adapter) { return adapter.scale != 0; })) {
    for (const config::AdapterSetting& adapter : adapters) layout.adapter_scales.push_back(adapter.scale);
  }
  return layout;
}

}  // namespace outrider::engine
