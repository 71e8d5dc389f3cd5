// The adapters of the matrices that one site has, as its backend's ops take them.
#pragma once

#include <cstddef>
#include <map>
#include <optional>

#include "engine/models/description.h"
#include "kernels/adapter_ops.h"
#include "kernels/backend.h"

namespace outrider::engine {

// What it returns stays where it is for as long as it lives, and is null where there are no adapters.
class SiteAdapters {
 public:
  SiteAdapters() = default;
  SiteAdapters(const SiteAdapters&) = delete;
  SiteAdapters& operator=(const SiteAdapters&) = delete;

  // `matrix_storage` is where the plan has put the matrix. Throws ModelError.
  void load(const ModelDescription& model, MatrixId id, kernels::Backend& backend, std::byte* matrix_storage);

  [[nodiscard]] const kernels::MatrixAdapters* of(MatrixId id) const;
  [[nodiscard]] const kernels::ExpertAdapters* of(const ExpertsBlock& block) const;
  [[nodiscard]] const kernels::MatrixAdapters* of_embedding() const { return embedding_ ? &*embedding_ : nullptr; }

 private:
  std::map<MatrixId, kernels::MatrixAdapters> products_;
  std::map<MatrixId, kernels::ExpertAdapters> experts_;  // by their router
  std::optional<kernels::MatrixAdapters> embedding_;
};

}  // namespace outrider::engine
