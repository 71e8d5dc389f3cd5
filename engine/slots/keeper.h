// Slots over a step loop. Actions run one at a time, on a thread of their own.
#pragma once

#include <deque>
#include <memory>
#include <mutex>
#include <optional>
#include <thread>

#include "engine/slots.h"
#include "engine/slots/actions.h"

namespace outrider::engine {

// The loop must go on advancing, or have shut down, until `stop` has returned, and must not advance once this is gone.
class SlotKeeper final : public Slots {
 public:
  SlotKeeper(StepLoop& loop, const StatePools& pools, const JobContext& context)
      : loop_(loop), pools_(pools), context_(context) {}
  SlotKeeper(const SlotKeeper&) = delete;
  SlotKeeper& operator=(const SlotKeeper&) = delete;
  ~SlotKeeper() override { stop(); }

  [[nodiscard]] std::vector<SlotStatus> list() const override { return loop_.slots().list(); }
  void use_storage(std::shared_ptr<const SlotStorage> storage) override;
  [[nodiscard]] std::unique_ptr<PendingSlotAction> start(SlotAction action, std::function<void()> on_outcome) override;

  void stop();

 private:
  struct Order;

  void enqueue(std::shared_ptr<Order> order);
  [[nodiscard]] std::shared_ptr<Order> dequeue();
  void run();
  [[nodiscard]] SlotOutcome attempt(const Order& order);

  StepLoop& loop_;
  StatePools pools_;
  JobContext context_;
  std::optional<SlotActions> actions_;
  std::shared_ptr<std::atomic<int>> num_orders_ = std::make_shared<std::atomic<int>>(0);
  std::mutex mutex_;                          // guards ready_
  std::deque<std::shared_ptr<Order>> ready_;  // their slots' requests have ended
  Doorbell doorbell_;
  std::atomic<bool> is_stopping_ = false;
  std::thread thread_;
};

}  // namespace outrider::engine
