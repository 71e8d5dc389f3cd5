#include "server/api/pooled_batch.h"

#include <spdlog/spdlog.h>

#include <algorithm>
#include <cmath>
#include <deque>

#include "server/api/adapters.h"
#include "server/api/long_json.h"
#include "server/api/tally.h"

namespace outrider::server::api {
namespace {

// WordPiece makes one token of any word that it does not know, and none of spaces, so no piece's length is a bound.
constexpr size_t kMostBytesPerToken = 128;
// Enough to keep two steps queued and the next ones ready, and few enough that a large batch neither fills the queue
// nor makes other clients wait for all of it.
constexpr size_t kSubmittedPerSequence = 4;
// Of the inputs that have been submitted and not yet written, unless one alone has more.
constexpr size_t kMaxPendingValues = size_t{1} << 21U;

std::string describe_input_limit(const engine::ModelInfo& model) {
  std::string text = "the maximum context length is " + std::to_string(model.context_tokens) + " tokens; shorten it";
  if (model.context_tokens < model.trained_context_tokens) {
    text += model.is_encoder ? ", or raise the server's -c, -b and -ub" : ", or raise the server's -c";
  }
  return text;
}

// A long reply is sent as it is computed, and no faster than it is read, so only a few inputs' values are ever held.
// Destroying it cancels what has not finished, and writes the request's line in the log.
class PooledBatch final : public http::DeferredResponse {
 public:
  PooledBatch(const Call& call, std::vector<PooledInput> inputs, std::unique_ptr<PooledFormat> format)
      : service_(call.service),
        path_(call.path),
        request_id_(call.request.id),
        tally_(service_.recorder, call.request.arrival),
        wake_(call.wake),
        inputs_(std::move(inputs)),
        format_(std::move(format)),
        options_{.cache_prompt = service_.settings.defaults.cache_prompt,
                 .adapter_scales = service_.adapters->scales_for(call.body),
                 .pooling = service_.model.pooling} {
    for (const PooledInput& input : inputs_) num_tokens_ += input.tokens.size();
    format_->open(num_tokens_, first_part_);
    submit_more();
    tally_.open(inputs_.size());
  }
  PooledBatch(const PooledBatch&) = delete;
  PooledBatch& operator=(const PooledBatch&) = delete;

  ~PooledBatch() override {
    spdlog::info("request {} {} {}: {} of {} inputs, {} prompt tokens, {:.0f} ms in all", request_id_, path_,
                 tally_.outcome(), num_written_, inputs_.size(), num_tokens_, tally_.seconds_since_arrival() * 1e3);
  }

  std::optional<http::Response> poll() override {
    try {
      const bool is_whole = write(first_part_, kMaxWholeBodyBytes);
      if (is_whole || first_part_.size() >= kMaxWholeBodyBytes) {
        return http::Response{.body = std::move(first_part_), .is_partial = !is_whole};
      }
      submit_more();
      return std::nullopt;
    } catch (const ApiError& error) {
      return word_error(path_, error);
    } catch (const engine::QueueFull& failure) {
      tally_.note_failure();
      return word_full_queue(path_, failure);
    }
  }

  bool poll_rest(std::string& body) override {
    try {
      if (write(body, kBodyPartBytes)) return true;
      submit_more();
    } catch (const ApiError& error) {
      spdlog::error("a reply that had begun is cut off: {}", error.what());
      throw;
    } catch (const engine::QueueFull&) {  // it is too late to refuse, and a later poll tries again
    }
    return false;
  }

 private:
  [[nodiscard]] size_t num_values_of(size_t index) const {
    return count_pooled_values(service_, inputs_[index].tokens.size());
  }

  // Throws QueueFull only when nothing of this batch is left to wake it for another try.
  void submit_more() {
    const size_t max_pending = kSubmittedPerSequence * service_.model.max_sequences;
    for (size_t next = num_written_ + pending_.size(); next < inputs_.size() && pending_.size() < max_pending; ++next) {
      if (!pending_.empty() && num_pending_values_ + num_values_of(next) > kMaxPendingValues) return;
      engine::Request request = options_;
      request.prompt = inputs_[next].tokens;
      request.second_segment_position = inputs_[next].second_segment_position;
      try {
        pending_.push_back(service_.engine.submit(std::move(request), wake_));
      } catch (const engine::QueueFull&) {
        if (pending_.empty()) throw;
        return;
      }
      num_pending_values_ += num_values_of(next);
    }
  }

  // Appends the rows that have come, until the body has about `max_bytes`. Returns whether it has ended.
  bool write(std::string& body, size_t max_bytes) {
    while (num_written_ < inputs_.size()) {
      if (body.size() >= max_bytes || (rest_.empty() && !take_values())) return false;
      const std::span<float> row = rest_.first(std::min<size_t>(rest_.size(), service_.model.width));
      rest_ = rest_.subspan(row.size());
      format_->add({num_written_, row, /*is_first=*/row.data() == values_.data(), /*is_last=*/rest_.empty()}, body);
      if (!rest_.empty()) continue;
      values_ = std::vector<float>();
      pending_.pop_front();
      num_pending_values_ -= num_values_of(num_written_++);
    }
    format_->close(num_tokens_, body);
    return true;
  }

  // Of the next input to be written. Returns whether it has finished.
  bool take_values() {
    if (pending_.empty()) return false;
    engine::Output output = pending_.front()->take();
    if (!output.finish) return false;
    if (!std::ranges::all_of(output.embedding, [](float value) { return std::isfinite(value); })) {
      tally_.note_failure();
      throw ApiError(500, "The model gave a value that is not finite for input " + std::to_string(num_written_));
    }
    tally_.count(*output.finish);
    rest_ = values_ = std::move(output.embedding);
    return true;
  }

  const Service& service_;
  std::string_view path_;
  std::string request_id_;
  Tally tally_;
  http::Wake wake_;
  std::vector<PooledInput> inputs_;
  std::unique_ptr<PooledFormat> format_;
  engine::Request options_;  // for every input
  size_t num_tokens_ = 0;
  size_t num_written_ = 0;
  std::deque<std::unique_ptr<engine::Generation>> pending_;  // of the inputs after those
  size_t num_pending_values_ = 0;
  std::vector<float> values_;  // of the first that is pending, once it has finished
  std::span<float> rest_;      // of those, still to be written
  std::string first_part_;
};

}  // namespace

bool pools(const Service& service) { return service.settings.embeddings || service.model.is_encoder; }

size_t count_pooled_values(const Service& service, size_t num_tokens) {
  return (service.model.pooling == config::Pooling::kNone ? num_tokens : 1) * service.model.width;
}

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
