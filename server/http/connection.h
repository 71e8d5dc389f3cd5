// One client, one request at a time.
#pragma once

#include <atomic>
#include <chrono>
#include <deque>
#include <memory>
#include <optional>
#include <string>

#include "server/http/event_loop.h"
#include "server/http/exchange.h"
#include "server/http/request_parser.h"
#include "server/http/transport.h"

namespace outrider::server::http {

// What all connections share. A socket thread only moves bytes and answers requests without a body, so it is never
// busy for long. Replies have threads of their own, so that streams flow while every worker is busy with a prompt.
struct Shared {
  const Handler& handler;
  Limits limits;
  std::atomic<size_t> num_connections = 0;
  std::atomic<size_t> num_open_requests = 0;  // read whole, and not yet answered whole
  std::atomic<size_t> num_body_bytes = 0;
  std::atomic<bool> is_out_of_descriptors = false;
  std::atomic<bool> is_draining = false;
  EventLoop workers;
  EventLoop repliers;
};

// Lives on the one thread of its loop.
class Connection : public std::enable_shared_from_this<Connection> {
 public:
  using Clock = std::chrono::steady_clock;

  // `seat` is its share of num_connections.
  Connection(std::unique_ptr<Transport> transport, Share seat, bool is_spare, EventLoop& loop, Shared& shared);

  void start();
  // Called now and then, so that moving a deadline for every token costs a store rather than a timer.
  void check_time(Clock::time_point now);
  // Fails the open request, if there is one, and closes within a second or so.
  void abort();
  [[nodiscard]] bool is_closed() const { return phase_ == Phase::kClosed; }

 private:
  enum class Phase : uint8_t {
    kHeader,
    kBody,
    kPreparing,  // no byte of the response is known
    kStreaming,
    kContinuing,  // with the body of a partial response
    kFinishing,   // its last bytes are in output_
    kLingering,   // closing with unread input would reset the connection, and the client might lose our answer
    kClosed,
  };

  [[nodiscard]] bool is_reading() const { return phase_ == Phase::kHeader || phase_ == Phase::kBody; }
  [[nodiscard]] bool is_answering() const {
    return phase_ == Phase::kPreparing || phase_ == Phase::kStreaming || phase_ == Phase::kContinuing;
  }
  void enter(Phase phase);

  // Every event goes through this: it does what the event asks, and then all that has become possible.
  void react(const Task& event);
  [[nodiscard]] Task later(Task event);
  bool step();
  void receive();
  void transmit();
  void wait_or_close(const Transfer& transfer, bool& may_try);

  void expect_request();
  void parse();
  void accept_header();
  void charge_body();
  void dispatch();
  void advance_exchange(EventLoop& threads);
  void apply(Progress progress);

  [[nodiscard]] Headers announce(int status);
  void respond(Response response);
  void respond_in_part(Response response);
  void send_part(std::string_view bytes, bool is_last);
  void refuse(int status, const std::string& message);
  void send(std::string bytes);
  void finish_response();
  void check_reading_time(Clock::duration elapsed);
  void close();

  std::unique_ptr<Transport> transport_;
  std::optional<Watch> watch_;
  Share seat_;
  const bool is_spare_;
  EventLoop& loop_;
  Shared& shared_;
  std::atomic<Phase> phase_ = Phase::kHeader;  // a worker reads it, to skip a request whose client has left
  Clock::time_point phase_start_;
  std::optional<Clock::time_point> abort_time_;

  std::string input_;
  bool has_new_input_ = false;
  bool may_read_ = true;  // false while the socket is awaited
  std::deque<std::string> output_;
  size_t num_sent_bytes_ = 0;  // of the first
  Clock::time_point last_send_;
  bool may_write_ = true;

  Request request_;
  std::optional<RequestParser> parser_;
  bool has_begun_ = false;  // some of the request has come
  Framing framing_;
  Share body_share_;
  Share open_request_;
  std::shared_ptr<Exchange> exchange_;
  bool is_exchange_away_ = false;  // on another thread
  bool is_woken_ = false;
};

}  // namespace outrider::server::http
