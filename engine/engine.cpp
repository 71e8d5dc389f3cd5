#include "engine/engine.h"

#include <spdlog/spdlog.h>

#include <algorithm>
#include <atomic>
#include <thread>
#include <utility>

#include "engine/forecast.h"
#include "engine/loaded_model.h"
#include "engine/machine/memory_watch.h"
#include "engine/scheduler/step_loop.h"
#include "engine/slots/keeper.h"

namespace outrider::engine {
namespace {

ModelInfo served_info(const LoadedModel& model, const Drafting& drafting) {
  ModelInfo info = model.info;
  if (model.drafter && drafting.policy) {
    info.draft_type = model.drafter->info().name;
    info.max_drafts = model.drafter->info().max_drafts;
  }
  return info;
}

JobContext job_context(LoadedModel& model) {
  return {model.tokenizer,  model.description.suppressed_tokens, model.info.context_tokens,
          model.max_queued, model.info.adapters.size(),          model.drafter ? nullptr : &model.pooler};
}

// A device that has failed has no figure, and a scrape must still be answered.
size_t device_bytes_in_use(const kernels::Backend& backend) {
  try {
    const std::optional<kernels::DeviceMemory> memory = backend.memory();
    return memory ? memory->total_bytes - memory->free_bytes : 0;
  } catch (const kernels::BackendError&) {
    return 0;
  }
}

class ThreadedEngine final : public Engine {
 public:
  ThreadedEngine(std::shared_ptr<LoadedModel> model, std::function<void(const std::string&)> on_fatal_error,
                 Drafting drafting)
      : model_(std::move(model)),
        info_(served_info(*model_, drafting)),
        pools_(forecast_of(*model_).pools),
        on_fatal_error_(std::move(on_fatal_error)),
        loop_(model_->stepper, model_->caches,
              {model_->plan.limits.max_rows, model_->plan.row_tile, model_->plan.limits.max_outputs,
               model_->plan.max_shared_rows},
              job_context(*model_), model_->drafter.get(), std::move(drafting)),
        slots_(loop_, {model_->caches, model_->deployment.sites(), model_->plan.limits.delta_net},
               job_context(*model_)),
        watch_(model_->memory_settings, pools_.front().pool, [this](bool is_short) { note_shortage(is_short); }) {
    model_->ledger.has_room_for = [this](const std::string& pool, size_t num_bytes) {
      return pool != pools_.front().pool.name || watch_.has_room_for(num_bytes);
    };
    thread_ = std::thread([this] { run(); });
  }

  ~ThreadedEngine() override {
    slots_.stop();
    is_stopping_ = true;
    loop_.doorbell().ring();
    thread_.join();
    model_->ledger.has_room_for = nullptr;
  }

  const ModelInfo& model() const override { return info_; }
  const Tokenizer& tokenizer() const override { return model_->tokenizer; }

  EngineStats stats() const override {
    EngineStats stats = loop_.stats();
    // An encoder's context is the limit of one input, and its pool holds many.
    stats.num_context_tokens_used = std::min(stats.num_context_tokens_used, info_.context_tokens);
    stats.memory = model_->ledger.entries();
    for (const PoolForecast& pool : pools_) {
      stats.reserved_memory.insert(stats.reserved_memory.end(), pool.uses.begin(), pool.uses.end());
      stats.pools.push_back({pool.pool.name, pool.pool.budget_bytes});
    }
    // An integrated GPU's driver reports the use of all RAM, ours included.
    const auto& gpu = model_->deployment.machine.gpu;
    if (!gpu || !gpu->is_integrated || !model_->plan.uses_gpu) stats.pools.front().measured_bytes = resident_bytes();
    stats.pools.back().measured_bytes += device_bytes_in_use(*model_->backend);
    return stats;
  }

  double stalled_seconds() const override { return loop_.stats().stalled_seconds; }
  Slots* slots() override { return &slots_; }

  std::unique_ptr<Generation> submit(Request request, std::function<void()> on_output) override {
    return loop_.submit(std::move(request), std::move(on_output));
  }

 private:
  void note_shortage(bool is_short) {
    if (is_short) {
      spdlog::warn("other processes have taken the memory, so the cache is given back and new requests wait");
    } else {
      spdlog::info("memory is back, and requests start again");
    }
    loop_.set_memory_shortage(is_short);
  }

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
  ModelInfo info_;
  std::vector<PoolForecast> pools_;
  std::function<void(const std::string&)> on_fatal_error_;
  StepLoop loop_;
  SlotKeeper slots_;
  MemoryWatch watch_;
  std::atomic<bool> is_stopping_ = false;
  std::thread thread_;
};

}  // namespace

std::unique_ptr<Engine> start_engine(std::shared_ptr<LoadedModel> model,
                                     std::function<void(const std::string&)> on_fatal_error, Drafting drafting) {
  return std::make_unique<ThreadedEngine>(std::move(model), std::move(on_fatal_error), std::move(drafting));
}

}  // namespace outrider::engine
