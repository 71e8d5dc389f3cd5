#include "server/api/pooled_batch.h"

#include <spdlog/spdlog.h>

#include <algorithm>
#include <chrono>
#include <cmath>
#include <map>

#include "server/api/adapters.h"

namespace outrider::server::api {
namespace {

// WordPiece makes one token of any word that it does not know, and none of spaces, so no piece's length is a bound.
constexpr size_t kMostBytesPerToken = 128;
// Enough to keep two steps queued and the next ones ready, and few enough that a large batch neither fills the queue
// nor makes other clients wait for all of it.
constexpr size_t kSubmittedPerSequence = 4;

std::string describe_input_limit(const engine::ModelInfo& model) {
  std::string text = "the maximum context length is " + std::to_string(model.context_tokens) + " tokens; shorten it";
  if (model.context_tokens < model.trained_context_tokens) {
    text += model.is_encoder ? ", or raise the server's -c, -b and -ub" : ", or raise the server's -c";
  }
  return text;
}

// Destroying it cancels what has not finished, and writes the request's line in the log.
class PooledBatch final : public http::DeferredResponse {
 public:
  PooledBatch(const Call& call, std::vector<PooledInput> inputs, std::unique_ptr<PooledFormat> format)
      : service_(call.service),
        path_(call.path),
        request_id_(call.request.id),
        arrival_(call.request.arrival),
        wake_(call.wake),
        inputs_(std::move(inputs)),
        format_(std::move(format)),
        options_{.cache_prompt = service_.settings.defaults.cache_prompt,
                 .adapter_scales = service_.adapters->scales_for(call.body),
                 .pooling = service_.model.pooling} {
    submit_more();
  }
  PooledBatch(const PooledBatch&) = delete;
  PooledBatch& operator=(const PooledBatch&) = delete;

  ~PooledBatch() override {
    for (size_t i = 0; !has_failed_ && i < running_.size(); ++i) service_.recorder.note_abandoned();
    const char* outcome = has_failed_ ? "failed" : num_finished_ < inputs_.size() ? "abandoned" : "finished";
    spdlog::info("request {} {} {}: {} of {} inputs, {} prompt tokens, {:.0f} ms in all", request_id_, path_, outcome,
                 num_finished_, inputs_.size(), num_tokens_, seconds_since_arrival() * 1e3);
  }

  std::optional<http::Response> poll() override {
    try {
      for (auto next = running_.begin(); next != running_.end();) {
        next = take_output(next->first, *next->second) ? running_.erase(next) : std::next(next);
      }
      submit_more();
      return running_.empty() ? std::optional(format_->whole(num_tokens_)) : std::nullopt;
    } catch (const ApiError& error) {
      has_failed_ = true;
      return word_error(path_, error);
    } catch (const engine::QueueFull& failure) {
      has_failed_ = true;
      return word_full_queue(path_, failure);
    }
  }

 private:
  // A full queue is fatal only when nothing of this batch is left to wake it for another try.
  void submit_more() {
    const size_t max_running = kSubmittedPerSequence * service_.model.max_sequences;
    for (; num_submitted_ < inputs_.size() && running_.size() < max_running; ++num_submitted_) {
      const PooledInput& input = inputs_[num_submitted_];
      engine::Request request = options_;
      request.prompt = input.tokens;
      request.second_segment_position = input.second_segment_position;
      try {
        running_.emplace(num_submitted_, service_.engine.submit(std::move(request), wake_));
      } catch (const engine::QueueFull&) {
        if (running_.empty()) throw;
        return;
      }
    }
  }

  // Returns whether the input has finished.
  bool take_output(size_t index, engine::Generation& generation) {
    engine::Output output = generation.take();
    if (!output.finish) return false;
    service_.recorder.note_finish(*output.finish, seconds_since_arrival());
    check_finish(*output.finish);
    if (!std::ranges::all_of(output.embedding, [](float value) { return std::isfinite(value); })) {
      throw ApiError(500, "The model gave a value that is not finite for input " + std::to_string(index));
    }
    format_->add(index, std::move(output.embedding));
    num_tokens_ += output.finish->num_prompt_tokens;
    ++num_finished_;
    return true;
  }

  [[nodiscard]] double seconds_since_arrival() const {
    return std::chrono::duration<double>(std::chrono::steady_clock::now() - arrival_).count();
  }

  const Service& service_;
  std::string_view path_;
  std::string request_id_;
  std::chrono::steady_clock::time_point arrival_;
  http::Wake wake_;
  std::vector<PooledInput> inputs_;
  std::unique_ptr<PooledFormat> format_;
  engine::Request options_;                                        // for every input
  std::map<size_t, std::unique_ptr<engine::Generation>> running_;  // by index
  size_t num_submitted_ = 0;
  size_t num_finished_ = 0;
  size_t num_tokens_ = 0;  // of those
  bool has_failed_ = false;
};

}  // namespace

bool pools(const Service& service) { return service.settings.embeddings || service.model.is_encoder; }

void check_input_bytes(const Service& service, const Field& field, size_t num_bytes) {
  const size_t fewest_tokens = num_bytes / std::max(kMostBytesPerToken, service.longest_token_bytes);
  if (fewest_tokens <= static_cast<size_t>(service.model.context_tokens)) return;
  throw ApiError::input_too_long(field.path(), std::to_string(num_bytes) + " bytes",
                                 describe_input_limit(service.model), fewest_tokens, service.model.context_tokens);
}

void check_input_tokens(const Service& service, const Field& field, size_t num_tokens) {
  if (num_tokens == 0) field.refuse("is empty");
  if (num_tokens <= static_cast<size_t>(service.model.context_tokens)) return;
  throw ApiError::input_too_long(field.path(), std::to_string(num_tokens) + " tokens",
                                 describe_input_limit(service.model), num_tokens, service.model.context_tokens);
}

size_t count_inputs(const Field& list) {
  const size_t num_inputs = list.array_size();
  if (num_inputs == 0) list.refuse("is empty");
  if (num_inputs > kMaxPooledInputs) list.refuse("has more than " + std::to_string(kMaxPooledInputs) + " entries");
  return num_inputs;
}

http::Reply start_pooling(const Call& call, std::vector<PooledInput> inputs, std::unique_ptr<PooledFormat> format) {
  return std::make_unique<PooledBatch>(call, std::move(inputs), std::move(format));
}

}  // namespace outrider::server::api
