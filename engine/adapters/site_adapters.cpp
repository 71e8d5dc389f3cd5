#include "engine/adapters/site_adapters.h"

#include "engine/adapters/adapter_set.h"

namespace outrider::engine {

void SiteAdapters::load(const ModelDescription& model, MatrixId id, kernels::Backend& backend,
                        std::byte* matrix_storage) {
  if (!model.adapters) return;
  const LoadedAdapters loaded =
      model.adapters->load(id, backend, matrix_storage + backend.matrix_bytes(model.spec(id)));
  if (loaded.table.num_ranks() > 0) embedding_ = loaded.table;
  if (loaded.product.num_ranks() == 0) return;
  const kernels::MatrixAdapters* adapters = &(products_[id] = loaded.product);
  for (const LayerDescription& layer : model.layers) {
    const auto* block = std::get_if<ExpertsBlock>(&layer.feed_forward);
    if (block == nullptr) continue;
    if (id == block->router) experts_[block->router].router = adapters;
    if (id == block->gate_up) experts_[block->router].gate_up = adapters;
    if (id == block->down) experts_[block->router].down = adapters;
    if (id == block->shared_gate_up) experts_[block->router].shared_gate_up = adapters;
    if (id == block->shared_down) experts_[block->router].shared_down = adapters;
  }
}

const kernels::MatrixAdapters* SiteAdapters::of(MatrixId id) const {
  const auto found = products_.find(id);
  return found != products_.end() ? &found->second : nullptr;
}

const kernels::ExpertAdapters* SiteAdapters::of(const ExpertsBlock& block) const {
  const auto found = experts_.find(block.router);
  return found != experts_.end() ? &found->second : nullptr;
}

}  // namespace outrider::engine
