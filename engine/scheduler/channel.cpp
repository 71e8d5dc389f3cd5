#include "engine/scheduler/channel.h"

#include <algorithm>
#include <iterator>
#include <utility>

namespace outrider::engine {
namespace {

class ChannelReader final : public Generation {
 public:
  explicit ChannelReader(std::shared_ptr<Channel> channel) : channel_(std::move(channel)) {}
  ~ChannelReader() override { channel_->close(); }

  Output take() override { return channel_->take(); }
  void stop() override { channel_->stop(); }

 private:
  std::shared_ptr<Channel> channel_;
};

}  // namespace

void Doorbell::ring() {
  const std::lock_guard lock(mutex_);
  is_rung_ = true;
  bell_.notify_one();
}

void Doorbell::wait() {
  std::unique_lock lock(mutex_);
  const auto is_rung = [this] { return is_rung_.load(); };
  if (const auto patience = std::exchange(patience_, std::nullopt)) {
    bell_.wait_for(lock, *patience, is_rung);
  } else {
    bell_.wait(lock, is_rung);
  }
}

Channel::Channel(std::shared_ptr<Doorbell> doorbell, std::function<void()> on_output)
    : doorbell_(std::move(doorbell)),
      on_output_(on_output ? std::make_shared<const std::function<void()>>(std::move(on_output)) : nullptr) {}

void Channel::write(Output output) {
  {
    const std::lock_guard lock(output_mutex_);
    const bool was_empty = output_.prompt_tokens.empty() && output_.tokens.empty();
    std::ranges::move(output.prompt_tokens, std::back_inserter(output_.prompt_tokens));
    std::ranges::move(output.tokens, std::back_inserter(output_.tokens));
    output_.finish = std::move(output.finish);
    output_.embedding = std::move(output.embedding);
    is_full_ = output_.prompt_tokens.size() + output_.tokens.size() >= kMaxUntakenTokens;
    if (!was_empty) return;
  }
  const std::lock_guard lock(callback_mutex_);
  if (const auto callback = on_output_) (*callback)();
}

Output Channel::take() {
  const std::lock_guard lock(output_mutex_);
  if (is_full_.exchange(false)) doorbell_->ring();
  return std::exchange(output_, {});
}

void Channel::stop() {
  is_stopped_ = true;
  doorbell_->ring();
}

void Channel::close() {
  is_closed_ = true;
  doorbell_->ring();
  const std::lock_guard lock(callback_mutex_);
  on_output_.reset();
}

std::unique_ptr<Generation> make_generation(std::shared_ptr<Channel> channel) {
  return std::make_unique<ChannelReader>(std::move(channel));
}

}  // namespace outrider::engine
