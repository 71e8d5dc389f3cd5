// Saving, restoring and erasing, for a thread that may wait. It has the engine's thread copy one batch at a time, and
// holds nothing that a request could not take from it.
#pragma once

#include <atomic>
#include <memory>
#include <stdexcept>
#include <string>
#include <vector>

#include "engine/scheduler/step_loop.h"
#include "engine/slots/state_map.h"

namespace outrider::engine {

// The engine stopped first.
class SlotCancellation : public std::runtime_error {
 public:
  SlotCancellation() : std::runtime_error("the server is shutting down") {}
};

// The three throw SlotRefusal, SlotCancellation, QueueFull, and std::runtime_error if the disk or the device fails.
class SlotActions {
 public:
  SlotActions(StepLoop& loop, const StatePools& pools, const JobContext& context,
              std::shared_ptr<const SlotStorage> storage);

  [[nodiscard]] SlotOutcome save(const SlotSequence& sequence, const std::string& filename);
  [[nodiscard]] SlotOutcome restore(int slot_id, const std::string& filename);
  [[nodiscard]] SlotOutcome erase(int slot_id);

  // From any thread. The action in progress ends soon, and so does any later one.
  void cancel();

 private:
  // Runs `work` on the engine's thread, and waits for its result.
  template <typename Work>
  auto ask(const Work& work);

  [[nodiscard]] SlotHeader describe(const SlotSequence& sequence) const;
  void choose_state(const SlotSequence& sequence, SlotHeader& header);
  // The file's size, or nothing if the cache lost the state meanwhile.
  [[nodiscard]] std::optional<uint64_t> write(const Prefix& prefix, const SlotHeader& header,
                                              const std::string& filename);

  [[nodiscard]] SlotSequence recognise(const SlotHeader& header) const;
  void verify(SlotReader& reader);
  // False if requests needed the room.
  [[nodiscard]] bool import(const Prefix& prefix, SlotReader& reader);
  [[nodiscard]] bool upload(const Prefix& prefix, SlotReader& reader);
  // These two return how many tokens that took.
  [[nodiscard]] int compute_missing(const SlotSequence& sequence, bool is_imported);
  [[nodiscard]] int compute(const SlotSequence& sequence, int num_tokens);

  StepLoop& loop_;
  JobContext context_;
  std::shared_ptr<const SlotStorage> storage_;
  StateMap map_;
  bool needs_snapshots_;
  bool has_snapshots_;
  std::vector<std::byte> buffer_;  // for one batch
  std::atomic<bool> is_cancelled_ = false;
  Doorbell doorbell_;
};

}  // namespace outrider::engine
