#include "engine/slots/keeper.h"

#include <utility>

#include "engine/concat.h"

namespace outrider::engine {

constexpr int kMinWaitingActions = 64;  // and two for each slot

// What an action shares with its reader.
class SlotTicket {
 public:
  explicit SlotTicket(std::function<void()> on_outcome) : on_outcome_(std::move(on_outcome)) {}

  // Only the first counts.
  void complete(SlotOutcome outcome) {
    const std::lock_guard lock(mutex_);
    if (outcome_) return;
    outcome_ = std::move(outcome);
    if (const std::function<void()> wake = on_outcome_) wake();
  }
  [[nodiscard]] std::optional<SlotOutcome> outcome() const {
    const std::lock_guard lock(mutex_);
    return outcome_;
  }
  void abandon() {
    const std::lock_guard lock(mutex_);
    on_outcome_ = nullptr;
    is_abandoned_ = true;
  }
  [[nodiscard]] bool is_abandoned() const { return is_abandoned_; }

 private:
  mutable std::recursive_mutex mutex_;  // the callback may drop the last owner of the reader
  std::function<void()> on_outcome_;
  std::optional<SlotOutcome> outcome_;
  std::atomic<bool> is_abandoned_ = false;
};

class SlotTicketReader final : public PendingSlotAction {
 public:
  explicit SlotTicketReader(std::shared_ptr<SlotTicket> ticket) : ticket_(std::move(ticket)) {}
  ~SlotTicketReader() override { ticket_->abandon(); }

  std::optional<SlotOutcome> outcome() const override { return ticket_->outcome(); }

 private:
  std::shared_ptr<SlotTicket> ticket_;
};

// Wherever it is dropped, its reader hears of it.
struct SlotKeeper::Order {
  ~Order() {
    if (num_orders) --*num_orders;
    if (ticket) ticket->complete({SlotOutcome::Status::kCancelled, SlotCancellation().what()});
  }

  SlotAction action;
  std::shared_ptr<std::atomic<int>> num_orders;
  std::shared_ptr<SlotTicket> ticket;
  std::shared_ptr<const SlotSequence> sequence;  // to save: the slot's when its requests had ended
};

void SlotKeeper::use_storage(std::shared_ptr<const SlotStorage> storage) {
  actions_.emplace(loop_, pools_, context_, std::move(storage));
  thread_ = std::thread([this] { run(); });
}

std::unique_ptr<PendingSlotAction> SlotKeeper::start(SlotAction action, std::function<void()> on_outcome) {
  const int num_slots = loop_.slots().num_slots();
  if (!actions_) throw RequestError("slots have no folder");
  if (action.slot_id < 0) throw RequestError("a slot's id must not be negative");
  auto order = std::make_shared<Order>();
  order->action = std::move(action);
  order->action.slot_id %= num_slots;
  order->num_orders = num_orders_;
  if (const int most = kMinWaitingActions + 2 * num_slots; ++*num_orders_ > most) {
    throw QueueFull(concat("the server is busy, with ", most, " actions on slots waiting"), 1);
  }
  order->ticket = std::make_shared<SlotTicket>(std::move(on_outcome));
  loop_.post([this, order] { loop_.slots().when_free(order->action.slot_id, [this, order] { enqueue(order); }); });
  return std::make_unique<SlotTicketReader>(order->ticket);
}

void SlotKeeper::enqueue(std::shared_ptr<Order> order) {
  if (order->action.kind == SlotAction::Kind::kSave) order->sequence = loop_.slots().sequence(order->action.slot_id);
  const std::lock_guard lock(mutex_);
  ready_.push_back(std::move(order));
  doorbell_.ring();
}

std::shared_ptr<SlotKeeper::Order> SlotKeeper::dequeue() {
  const std::lock_guard lock(mutex_);
  if (ready_.empty()) return nullptr;
  std::shared_ptr<Order> order = std::move(ready_.front());
  ready_.pop_front();
  return order;
}

void SlotKeeper::run() {
  while (true) {
    static_cast<void>(doorbell_.answer());
    if (is_stopping_) return;
    const std::shared_ptr<Order> order = dequeue();
    if (!order) {
      doorbell_.wait();
    } else if (!order->ticket->is_abandoned()) {
      const Clock::time_point start_time = Clock::now();
      SlotOutcome outcome = attempt(*order);
      outcome.seconds = seconds_between(start_time, Clock::now());
      order->ticket->complete(std::move(outcome));
    }
  }
}

SlotOutcome SlotKeeper::attempt(const Order& order) {
  using enum SlotOutcome::Status;
  const auto& [kind, slot_id, filename] = order.action;
  try {
    if (kind == SlotAction::Kind::kSave) return actions_->save(*order.sequence, filename);
    return kind == SlotAction::Kind::kRestore ? actions_->restore(slot_id, filename) : actions_->erase(slot_id);
  } catch (const SlotRefusal& error) {
    return {kRefused, error.what()};
  } catch (const RequestError& error) {
    return {kRefused, error.what()};
  } catch (const SlotCancellation& error) {
    return {kCancelled, error.what()};
  } catch (const QueueFull& error) {
    return {kCancelled, error.what(), error.retry_after_seconds};
  } catch (const std::exception& error) {
    return {kFailed, error.what()};
  }
}

void SlotKeeper::stop() {
  if (!thread_.joinable()) return;
  is_stopping_ = true;
  actions_->cancel();
  doorbell_.ring();
  thread_.join();
}

}  // namespace outrider::engine
