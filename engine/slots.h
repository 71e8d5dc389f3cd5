// llama-server's slots. State lives in the prefix cache, which all requests share, so a slot owns no memory: it is a
// name for the last sequence that ran under its id.
#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "engine/request.h"

namespace outrider::engine {

// For Request::slot_id. An id past the last slot wraps around, and requests with one id do not wait for each other.
inline constexpr int kAnySlot = -1;
inline constexpr int kNoSlot = -2;  // for work that no client would want to save

// The request that a slot runs, or ran last.
struct SlotTask {
  uint64_t id = 0;
  std::shared_ptr<const Request> options;  // only its numbers and switches, and nothing that a client wrote
  int num_cached_tokens = 0;               // of the prompt, reused
  int num_computed_tokens = 0;             // of the prompt, so far
  int num_generated_tokens = 0;
  bool has_new_line = false;
};

struct SlotStatus {
  bool is_busy = false;
  int num_tokens = 0;
  std::optional<SlotTask> task;
};

struct SlotAction {
  enum class Kind : uint8_t { kSave, kRestore, kErase };

  Kind kind = Kind::kErase;
  int slot_id = 0;
  std::string filename;  // within the folder
};

struct SlotOutcome {
  // After any but the first, the slot and the folder are as they were.
  enum class Status : uint8_t { kDone, kRefused, kFailed, kCancelled };

  Status status = Status::kDone;
  std::string cause;
  int retry_after_seconds = 0;  // if a full queue cancelled it
  int num_tokens = 0;
  int num_computed_tokens = 0;  // of those restored, the ones that the file had no usable state for
  uint64_t num_bytes = 0;
  double seconds = 0;
};

// Destroying it cancels an action that has not begun.
class PendingSlotAction {
 public:
  virtual ~PendingSlotAction() = default;
  [[nodiscard]] virtual std::optional<SlotOutcome> outcome() const = 0;
};

struct SlotStorage;  // slots/storage.h

// Every method is safe from any thread, and none waits for a step or a disk.
class Slots {
 public:
  virtual ~Slots() = default;

  // By id; there are ModelInfo::max_sequences.
  [[nodiscard]] virtual std::vector<SlotStatus> list() const = 0;
  // Once, before any action. The storage was opened with the settings that the model was loaded with.
  virtual void use_storage(std::shared_ptr<const SlotStorage> storage) = 0;
  // The action waits for the requests that the slot has now. `on_outcome` must only wake the reader, and is never
  // called after the result is destroyed. Throws RequestError and QueueFull.
  [[nodiscard]] virtual std::unique_ptr<PendingSlotAction> start(SlotAction action,
                                                                 std::function<void()> on_outcome) = 0;
};

}  // namespace outrider::engine
