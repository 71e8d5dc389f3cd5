#include "server/http/connection.h"

#include <algorithm>
#include <array>

#include "server/http/request_id.h"

namespace outrider::server::http {
namespace {

constexpr size_t kReadBytes = size_t{64} << 10U;
constexpr size_t kWriteBytes = size_t{128} << 10U;
constexpr int kStepsPerTurn = 8;  // after which the loop's other connections go first
constexpr size_t kSmallBodyBytes = size_t{1} << 20U;
constexpr auto kLingerTime = std::chrono::seconds(10);
constexpr auto kSpareTime = std::chrono::seconds(2);
constexpr auto kAbortTime = std::chrono::seconds(1);
constexpr int kClientLeft = 499;  // as nginx counts it
constexpr const char* kShuttingDown = "The server is shutting down";
constexpr const char* kRetryAfter = "Retry-After";

std::string in_seconds(Limits::Time time) { return std::to_string((time.count() + 999) / 1000) + " s"; }

}  // namespace

Connection::Connection(std::unique_ptr<Transport> transport, Share seat, bool is_spare, EventLoop& loop, Shared& shared)
    : transport_(std::move(transport)), seat_(std::move(seat)), is_spare_(is_spare), loop_(loop), shared_(shared) {}

void Connection::start() {
  react([this] {
    watch_.emplace(loop_, transport_->descriptor());
    expect_request();
  });
}

void Connection::enter(Phase phase) {
  phase_ = phase;
  phase_start_ = Clock::now();
}

void Connection::react(const Task& event) {
  if (is_closed()) return;
  try {
    event();
    for (int i = 0; i < kStepsPerTurn; ++i) {
      if (!step()) return;
    }
    loop_.post(later([] {}));
  } catch (const std::exception&) {  // out of memory, most likely, which need not be the end of the other clients
    close();
  }
}

Task Connection::later(Task event) {
  return [self = shared_from_this(), event = std::move(event)] { self->react(event); };
}

// Returns whether it did anything.
bool Connection::step() {
  const bool is_sent = output_.empty();
  // Input is read while a reply is made too: that is how a queued or silent request learns that its client has left.
  const bool has_room = (is_reading() && !has_new_input_) || input_.size() < kReadBytes;
  if (is_closed()) return false;
  if (!is_sent && may_write_) {
    transmit();
  } else if (is_sent && phase_ == Phase::kFinishing) {
    finish_response();
  } else if (is_reading() && has_new_input_) {
    parse();
  } else if (is_answering() && abort_time_ && !is_exchange_away_) {
    apply(exchange_->fail(503, kShuttingDown));
  } else if (is_answering() && is_sent && is_woken_ && !is_exchange_away_) {
    is_woken_ = false;
    advance_exchange(shared_.repliers);
  } else if (may_read_ && has_room && phase_ != Phase::kFinishing) {
    receive();
  } else {
    return false;
  }
  return true;
}

void Connection::receive() {
  thread_local std::array<char, kReadBytes> buffer;
  const Transfer transfer = transport_->read(buffer);
  if (transfer.num_bytes == 0) return wait_or_close(transfer, may_read_);
  if (phase_ == Phase::kLingering) return;
  input_.append(buffer.data(), transfer.num_bytes);
  has_new_input_ = true;
}

void Connection::transmit() {
  const Transfer transfer = transport_->write(std::string_view(output_.front()).substr(num_sent_bytes_, kWriteBytes));
  if (transfer.num_bytes == 0) return wait_or_close(transfer, may_write_);
  num_sent_bytes_ += transfer.num_bytes;
  if (num_sent_bytes_ < output_.front().size()) return;
  output_.pop_front();
  num_sent_bytes_ = 0;
  last_send_ = Clock::now();
}

void Connection::wait_or_close(const Transfer& transfer, bool& may_try) {
  if (!transfer.awaited) return close();
  may_try = false;
  watch_->wait(*transfer.awaited, later([&may_try] { may_try = true; }));
}

void Connection::expect_request() {
  enter(Phase::kHeader);
  request_ = {};
  parser_.emplace(shared_.limits, request_);
  has_begun_ = false;
  has_new_input_ = !input_.empty();
}

void Connection::parse() {
  has_new_input_ = false;
  has_begun_ = has_begun_ || input_.find_first_not_of("\r\n") != std::string::npos;
  try {
    input_.erase(0, parser_->put(input_));
    if (phase_ == Phase::kHeader && parser_->has_header()) accept_header();
    if (phase_ == Phase::kBody) charge_body();
    if (phase_ == Phase::kBody && parser_->is_done()) dispatch();
  } catch (const BadRequest& failure) {
    refuse(failure.status, failure.what());
  }
  if (input_.empty()) input_.shrink_to_fit();
}

void Connection::accept_header() {
  enter(Phase::kBody);
  request_.id = choose_request_id(request_.id);
  request_.arrival = phase_start_;
  framing_ = parser_->framing();
  body_share_ = Share(shared_.num_body_bytes);
  if (is_spare_ && request_.method != "GET") {
    throw BadRequest(503, "The server is at its limit of " + std::to_string(shared_.limits.num_connections) +
                              " connections; try again");
  }
  if (!parser_->is_done() && !input_.empty()) input_.erase(0, parser_->put(input_));
  if (auto response = shared_.handler.screen(request_)) {
    framing_.keep_alive = framing_.keep_alive && parser_->is_done();
    return respond(std::move(*response));
  }
  if (parser_->expects_continue() && !parser_->is_done()) send("HTTP/1.1 100 Continue\r\n\r\n");
}

// By what has come rather than by what was announced, or a few headers could take it all. Large bodies leave a quarter
// to the small.
void Connection::charge_body() {
  const size_t num_bytes = request_.body.size();
  const size_t limit = shared_.limits.all_bodies_bytes;
  if (body_share_.grow_to(num_bytes, num_bytes > kSmallBodyBytes ? limit - limit / 4 : limit)) return;
  throw BadRequest(503, "The server holds as many request bodies as fit its limit of " + std::to_string(limit) +
                            " bytes; try again");
}

void Connection::dispatch() {
  enter(Phase::kPreparing);
  open_request_ = Share(shared_.num_open_requests, 1);
  request_.arrival = phase_start_;
  std::string body = std::exchange(request_.body, {});
  const bool is_quick = body.empty();
  Request whole = request_;
  whole.body = std::move(body);
  // It keeps nothing alive, since the handler may hold it for longer than the server lives.
  Wake wake = [weak = weak_from_this()] {
    if (const auto self = weak.lock()) self->loop_.post(self->later([&woken = self->is_woken_] { woken = true; }));
  };
  exchange_ = std::make_shared<Exchange>(shared_.handler, std::move(whole), std::move(body_share_), std::move(wake));
  is_woken_ = true;  // for the first poll
  if (is_quick) return apply(exchange_->advance());
  advance_exchange(shared_.workers);
}

void Connection::advance_exchange(EventLoop& threads) {
  is_exchange_away_ = true;
  threads.post([self = shared_from_this(), exchange = exchange_]() mutable {
    if (!self->is_answering()) return;
    const auto progress = std::make_shared<Progress>(exchange->advance());
    exchange.reset();
    self->loop_.post(self->later([connection = self.get(), progress] {
      connection->is_exchange_away_ = false;
      if (connection->is_answering()) connection->apply(std::move(*progress));
    }));
  });
}

void Connection::apply(Progress progress) {
  if (progress.response && progress.response->is_partial) return respond_in_part(std::move(*progress.response));
  if (progress.response) return respond(std::move(*progress.response));
  if (progress.is_broken) return close();  // a stream without its last chunk is an error to the client
  if (progress.opens_stream) {
    framing_.keep_alive = framing_.keep_alive && framing_.chunked;
    const Headers headers = announce(200);
    enter(framing_.head_only ? Phase::kFinishing : Phase::kStreaming);
    return send(format_stream_head(headers, framing_));
  }
  send_part(progress.events, progress.ends_stream);
}

void Connection::send_part(std::string_view bytes, bool is_last) {
  send(format_stream_part(bytes, is_last, framing_));
  if (is_last) enter(Phase::kFinishing);
  if (phase_ == Phase::kContinuing && !bytes.empty()) is_woken_ = true;
}

// Settles the head of the response, and returns the headers that every kind has.
Headers Connection::announce(int status) {
  if (is_spare_ || shared_.is_draining) framing_.keep_alive = false;
  const RequestScope scope(request_.id);
  shared_.handler.note_response(request_, status);
  Headers headers = shared_.handler.common_headers(request_);
  headers.emplace_back("X-Request-Id", request_.id);
  return headers;
}

void Connection::respond(Response response) {
  enter(Phase::kFinishing);
  exchange_.reset();
  std::string().swap(request_.body);
  body_share_ = {};
  if (response.status == 503 && std::ranges::count(response.headers, kRetryAfter, &Headers::value_type::first) == 0) {
    response.headers.emplace_back(kRetryAfter, "1");
  }
  for (auto& header : announce(response.status)) response.headers.push_back(std::move(header));
  std::string head = format_head(response, framing_);
  if (framing_.head_only) return send(std::move(head));
  if (response.body.size() < kWriteBytes) return send(std::move(head) + response.body);
  send(std::move(head));
  send(std::move(response.body));
}

void Connection::respond_in_part(Response response) {
  framing_.keep_alive = framing_.keep_alive && framing_.chunked;
  for (auto& header : announce(response.status)) response.headers.push_back(std::move(header));
  enter(framing_.head_only ? Phase::kFinishing : Phase::kContinuing);
  send(format_head(response, framing_));
  if (!framing_.head_only) send_part(response.body, /*is_last=*/false);
}

void Connection::refuse(int status, const std::string& message) {
  request_.id = choose_request_id(request_.id);
  framing_ = {.head_only = parser_->framing().head_only};
  respond(shared_.handler.error(request_, status, message));
}

void Connection::send(std::string bytes) {
  if (bytes.empty()) return;
  if (output_.empty()) last_send_ = Clock::now();
  output_.push_back(std::move(bytes));
}

void Connection::finish_response() {
  exchange_.reset();
  open_request_ = {};
  if (framing_.keep_alive && !abort_time_) return expect_request();
  transport_->end_output();
  if (abort_time_) return close();
  std::string().swap(input_);
  enter(Phase::kLingering);
}

void Connection::check_time(Clock::time_point now) {
  react([this, now] {
    const Limits& limits = shared_.limits;
    if (abort_time_ && now - *abort_time_ > kAbortTime) return close();
    if (!output_.empty()) {
      if (now - last_send_ > limits.transfer_time) close();
    } else if (is_reading()) {
      check_reading_time(now - phase_start_);
    } else if (phase_ == Phase::kStreaming && now - last_send_ > limits.heartbeat_time) {
      send(format_stream_part(":\n\n", /*is_last=*/false, framing_));
    } else if (phase_ == Phase::kContinuing) {
      is_woken_ = true;
    } else if (phase_ == Phase::kLingering && now - phase_start_ > (is_spare_ ? kSpareTime : kLingerTime)) {
      close();
    }
  });
}

void Connection::check_reading_time(Clock::duration elapsed) {
  const Limits& limits = shared_.limits;
  const bool is_crowded = shared_.is_out_of_descriptors ||
                          shared_.num_connections >= static_cast<size_t>(limits.num_connections) ||
                          (body_share_.amount() > kReadBytes && shared_.num_body_bytes > limits.all_bodies_bytes / 2);
  Limits::Time allowed = phase_ == Phase::kHeader ? limits.idle_time : limits.transfer_time;
  if (is_crowded) allowed = std::min(allowed, limits.crowded_time);
  if (is_spare_) allowed = std::min<Limits::Time>(allowed, kSpareTime);
  if (elapsed <= allowed) return;
  if (!has_begun_) return close();
  refuse(408, std::string("The request's ") + (phase_ == Phase::kHeader ? "headers" : "body") +
                  " did not arrive within the limit of " + in_seconds(allowed));
}

void Connection::abort() {
  react([this] {
    abort_time_ = Clock::now();
    if (phase_ == Phase::kPreparing) return refuse(503, kShuttingDown);  // a worker need not be waited for
    if (is_reading() || phase_ == Phase::kLingering) close();
  });
}

void Connection::close() {
  const RequestScope scope(request_.id);
  if (phase_.exchange(Phase::kClosed) == Phase::kPreparing) shared_.handler.note_response(request_, kClientLeft);
  exchange_.reset();
  watch_.reset();
  transport_.reset();
  output_.clear();
  std::string().swap(request_.body);
  body_share_ = {};
  open_request_ = {};
  seat_ = {};
}

}  // namespace outrider::server::http
