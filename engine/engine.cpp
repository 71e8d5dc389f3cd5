#include "engine/engine.h"

#include <atomic>
#include <thread>
#include <utility>

#include "engine/loaded_model.h"
#include "engine/scheduler/step_loop.h"

namespace outrider::engine {
namespace {

class ThreadedEngine final : public Engine {
 public:
  ThreadedEngine(std::shared_ptr<LoadedModel> model, std::function<void(const std::string&)> on_fatal_error)
      : model_(std::move(model)),
        on_fatal_error_(std::move(on_fatal_error)),
        loop_(model_->stepper, model_->caches, {model_->plan.limits.max_rows, model_->plan.row_tile},
              {model_->tokenizer, model_->description.suppressed_tokens, model_->info.context_tokens}),
        thread_([this] { run(); }) {}

  ~ThreadedEngine() override {
    is_stopping_ = true;
    loop_.doorbell().ring();
    thread_.join();
  }

  const ModelInfo& model() const override { return model_->info; }
  const Tokenizer& tokenizer() const override { return model_->tokenizer; }

  EngineStats stats() const override {
    EngineStats stats = loop_.stats();
    stats.memory = model_->ledger.entries();
    return stats;
  }

  std::unique_ptr<Generation> submit(Request request, std::function<void()> on_output) override {
    return loop_.submit(std::move(request), std::move(on_output));
  }

 private:
  void run() {
    try {
      while (!is_stopping_) {
        // `advance` may have answered the ring that came with is_stopping_.
        if (!loop_.advance() && !is_stopping_) loop_.doorbell().wait();
      }
      loop_.drain();
      loop_.shut_down(FinishReason::kCancelled, {});
    } catch (const std::exception& error) {
      loop_.shut_down(FinishReason::kError, error.what());
      if (on_fatal_error_) on_fatal_error_(error.what());
    }
  }

  std::shared_ptr<LoadedModel> model_;
  std::function<void(const std::string&)> on_fatal_error_;
  StepLoop loop_;
  std::atomic<bool> is_stopping_ = false;
  std::thread thread_;
};

}  // namespace

std::unique_ptr<Engine> start_engine(std::shared_ptr<LoadedModel> model,
                                     std::function<void(const std::string&)> on_fatal_error) {
  return std::make_unique<ThreadedEngine>(std::move(model), std::move(on_fatal_error));
}

std::unique_ptr<Engine> start_engine(const config::EngineSettings& settings,
                                     std::function<void(const std::string&)> on_fatal_error) {
  return start_engine(load_model(settings), std::move(on_fatal_error));
}

}  // namespace outrider::engine
