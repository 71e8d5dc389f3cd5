// How one GGUF tensor is made from stored ones.
#pragma once

#include <cstdint>
#include <functional>
#include <optional>
#include <string>
#include <vector>

#include "engine/formats/indexed_model.h"
#include "engine/formats/safetensors.h"

namespace outrider::engine {

// Cuts dimension `axis`, which must have `num_slices * slice_size` entries, into slices and keeps some, in a new order.
struct Selection {
  size_t axis = 0;
  int64_t num_slices = 0;
  int64_t slice_size = 1;
  int64_t num_kept = 0;
  std::function<int64_t(int64_t)> source_of;  // the stored slice that goes to a place
};

struct TensorRecipe {
  std::vector<StoredTensor> sources;  // several are stacked along a new outermost dimension
  std::optional<Selection> selection;
  float (*to_f32)(float) = nullptr;  // if set, the result is F32, and this is applied to each value
};

// Checks the recipe now, and carries it out whenever the tensor is read. Throws ModelError.
void add_recipe(std::string name, TensorRecipe recipe, IndexedModel& model);

}  // namespace outrider::engine
