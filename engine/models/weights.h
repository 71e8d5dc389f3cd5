// A model's matrices and vectors on the device.
#pragma once

#include <cstddef>
#include <functional>
#include <memory>
#include <optional>
#include <vector>

#include "engine/adapters/site_adapters.h"
#include "engine/memory/buffer.h"
#include "engine/memory/plan.h"
#include "engine/models/description.h"

namespace outrider::engine {

class Weights;

struct WeightsOptions {
  const Weights* target = nullptr;  // for a drafter's weights, which it must outlive
  // Where the GPU shares RAM, its driver may fail or hang rather than reclaim the page cache.
  bool drops_page_cache = false;
  std::function<void(const PlacedMatrix&)> on_loaded;
};

// One site's: it has only the matrices of its layout, and those that a drafter borrows.
class Weights {
 public:
  // The backend is prepared. No more than one matrix's tensors are in host memory at a time.
  Weights(const ModelFile& file, const ModelDescription& model, const WeightsLayout& layout, kernels::Backend& backend,
          Ledger& ledger, const WeightsOptions& options);

  const kernels::Matrix& operator[](MatrixId id) const { return *matrices_[static_cast<size_t>(id)]; }
  const float* operator[](VectorId id) const { return vectors_[static_cast<size_t>(id)]; }
  const kernels::Matrix* operator[](std::optional<MatrixId> id) const { return id ? &(*this)[*id] : nullptr; }
  const float* operator[](std::optional<VectorId> id) const { return id ? (*this)[*id] : nullptr; }
  [[nodiscard]] const SiteAdapters& adapters() const { return adapters_; }

 private:
  Buffer storage_;
  std::vector<std::shared_ptr<const kernels::Matrix>> matrices_;
  std::vector<const float*> vectors_;
  SiteAdapters adapters_;
};

// The values that `source` puts on the device.
std::vector<float> read_vector(const ModelFile& file, const VectorSource& source);

}  // namespace outrider::engine
