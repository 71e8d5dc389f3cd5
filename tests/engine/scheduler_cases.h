// What the scheduler's tests share: random cases, and checks of their outcome.
#pragma once

#include <random>
#include <vector>

#include "tests/engine/scheduler_rig.h"

namespace outrider::testing {

class Dice {
 public:
  explicit Dice(int seed) : random_(seed) {}
  int between(int low, int high) { return std::uniform_int_distribution(low, high)(random_); }
  bool one_in(int count) { return between(1, count) == 1; }

 private:
  std::mt19937 random_;
};

engine::Request random_request(Dice& dice, int context_tokens);
RigSettings random_settings(Dice& dice, bool is_asynchronous);
void add_random_drafting(Dice& dice, RigSettings& settings, bool is_on_device);

// These throw std::logic_error with the rule that was broken.
void check_finished_as_if_alone(const SchedulerRig& rig, const Client& client);
// Of a client that has left, what it had read by then must be right.
void check_every_client(const SchedulerRig& rig);

std::vector<int> step_rows(const SchedulerRig& rig);

}  // namespace outrider::testing
