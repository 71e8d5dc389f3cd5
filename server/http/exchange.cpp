#include "server/http/exchange.h"

#include "server/http/request_id.h"

namespace outrider::server::http {

Exchange::Exchange(const Handler& handler, Request request, Share body_share, Wake wake)
    : handler_(handler), request_(std::move(request)), body_share_(std::move(body_share)), wake_(std::move(wake)) {}

Progress Exchange::advance() {
  const RequestScope scope(request_.id);
  try {
    return deferred_ || stream_ ? poll() : start();
  } catch (const std::exception& error) {
    return fail(500, error.what());
  }
}

Progress Exchange::start() {
  Reply reply = handler_.handle(request_, wake_);
  std::string().swap(request_.body);
  body_share_ = {};
  if (auto* response = std::get_if<Response>(&reply)) return {.response = std::move(*response)};
  if (auto* deferred = std::get_if<std::unique_ptr<DeferredResponse>>(&reply)) {
    deferred_ = std::move(*deferred);
    return {};
  }
  stream_ = std::get<std::unique_ptr<EventStream>>(std::move(reply));
  return {.opens_stream = true};
}

// A finished reply is destroyed here, since freeing a large one is work too.
Progress Exchange::poll() {
  Progress progress;
  if (has_responded_) {
    progress.ends_stream = deferred_->poll_rest(progress.events);
    if (progress.ends_stream) deferred_.reset();
  } else if (deferred_) {
    progress.response = deferred_->poll();
    has_responded_ = progress.response && progress.response->is_partial;
    if (progress.response && !has_responded_) deferred_.reset();
  } else {
    progress.ends_stream = stream_->poll(progress.events);
    if (progress.ends_stream) stream_.reset();
  }
  return progress;
}

Progress Exchange::fail(int status, const std::string& message) {
  const RequestScope scope(request_.id);
  if (has_responded_) return {.is_broken = true};
  if (!stream_) return {.response = handler_.error(request_, status, message)};
  Progress progress{.ends_stream = true};
  try {
    stream_->interrupt(status, message, progress.events);
  } catch (const std::exception&) {
    progress.events.clear();
  }
  progress.is_broken = progress.events.empty();
  return progress;
}

}  // namespace outrider::server::http
