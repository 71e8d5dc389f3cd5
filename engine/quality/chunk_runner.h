// Gets whole rows of logits out of a model, outside the scheduler.
#pragma once

#include <functional>
#include <span>
#include <vector>

#include "kernels/step.h"

namespace outrider::engine {

struct LoadedModel;

// It holds one slot and the pages of one chunk for as long as it lives. They must be free.
class ChunkRunner {
 public:
  // `logits` is [rows][vocabulary], for consecutive positions from `first_position` on.
  using OnLogits = std::function<void(int first_position, std::span<const float> logits)>;

  ChunkRunner(LoadedModel& model, int chunk_tokens);
  ChunkRunner(const ChunkRunner&) = delete;
  ChunkRunner& operator=(const ChunkRunner&) = delete;
  ~ChunkRunner();

  // Reads the tokens as a new sequence, in steps as large as the plan allows, and gives the logits of every position
  // from `first_output` on.
  void run(std::span<const TokenId> tokens, int first_output, const OnLogits& on_logits);

 private:
  [[nodiscard]] kernels::StepLayout lay_out(std::span<const TokenId> tokens, int begin, int first_output) const;

  LoadedModel& model_;
  int slot_;
  std::vector<int32_t> pages_;
  std::vector<float> logits_;
};

}  // namespace outrider::engine
