#include "engine/sampling/mask_workers.h"

#include <deque>

#include "tests/catch.h"

namespace outrider::testing {
namespace {

// Allows one token, whose id rises with each that is accepted.
class Staircase final : public engine::TokenConstraint, public engine::ConstraintSource {
 public:
  explicit Staircase(TokenId first) : next_(first) {}

  [[nodiscard]] std::unique_ptr<engine::TokenConstraint> start() const override {
    return std::make_unique<Staircase>(next_);
  }
  bool fill_mask(std::span<uint32_t> mask) override {
    mask.front() = 1U << static_cast<uint32_t>(next_);
    return true;
  }
  bool accept(TokenId token) override {
    if (token != next_) return false;
    ++next_;
    return true;
  }
  void roll_back(int num_tokens) override { next_ -= num_tokens; }

 private:
  TokenId next_;
};

TEST_CASE("each sequence gets its own masks, on one thread or on several") {
  constexpr int kSequences = 20;
  engine::MaskWorkers workers(std::chrono::microseconds(GENERATE(0, 1'000'000'000)));
  std::deque<engine::TokenFilter> filters;
  std::vector<kernels::SampleRequest> requests(size_t{2} * kSequences);
  std::vector<engine::MaskTask> tasks;
  for (TokenId first = 0; first < kSequences; ++first) {
    filters.emplace_back(std::make_shared<Staircase>(first), std::vector<TokenId>(), 32);
    tasks.push_back({&filters.back(), std::span(requests).subspan(size_t{2} * first, 2), {first}});
  }
  workers.run(tasks);
  for (size_t i = 0; i < requests.size(); ++i) CHECK(requests[i].allowed == std::vector{1U << (i / 2 + i % 2)});
}

}  // namespace
}  // namespace outrider::testing
