// The only file that includes Beast and Asio, which are slow to compile.
#include "server/http/server.h"

#include <algorithm>
#include <atomic>
#include <boost/asio/io_context.hpp>
#include <boost/asio/ip/tcp.hpp>
#include <boost/asio/post.hpp>
#include <boost/asio/steady_timer.hpp>
#include <boost/asio/strand.hpp>
#include <boost/asio/thread_pool.hpp>
#include <boost/asio/write.hpp>
#include <boost/beast/core/flat_buffer.hpp>
#include <boost/beast/http/parser.hpp>
#include <boost/beast/http/read.hpp>
#include <boost/beast/http/string_body.hpp>
#include <sstream>
#include <thread>

#include "server/http/wire.h"

namespace outrider::server::http {
namespace {

namespace asio = boost::asio;
namespace beast = boost::beast;
using asio::ip::tcp;
using boost::system::error_code;
using Clock = std::chrono::steady_clock;

// Deadlines are looked at this often, so that moving one for every token costs a store rather than a timer.
constexpr auto kTickTime = std::chrono::milliseconds(250);
constexpr auto kLingerTime = std::chrono::seconds(5);
constexpr size_t kReadBytes = size_t{64} << 10U;
constexpr unsigned kMaxSocketThreads = 4;
constexpr unsigned kMaxWorkerThreads = 16;

unsigned count_threads(unsigned most) { return std::clamp(std::thread::hardware_concurrency(), 2U, most); }

// What all connections share.
struct Shared {
  const Handler& handler;
  Limits limits;
  asio::thread_pool workers{count_threads(kMaxWorkerThreads)};
  std::atomic<bool> is_stopping = false;
};

// One client, one request at a time. All but handle() runs on the socket's strand. Its timer keeps it alive.
class Connection : public std::enable_shared_from_this<Connection> {
 public:
  Connection(tcp::socket socket, Shared& shared)
      : socket_(std::move(socket)), strand_(socket_.get_executor()), timer_(strand_), shared_(shared) {}

  void start() {
    error_code ignored;
    socket_.set_option(tcp::no_delay(true), ignored);
    socket_.non_blocking(true, ignored);
    // It owns nothing of Asio's, since the handler may keep it for longer than the server lives.
    wake_ = [weak = weak_from_this()] {
      if (const auto self = weak.lock()) asio::post(self->strand_, [self] { self->poll(); });
    };
    read_header();
    tick();
  }

 private:
  enum class Phase { kReading, kPreparing, kSending, kClosed };
  using Step = void (Connection::*)();

  void tick() {
    if (phase_ == Phase::kClosed) return;
    if (shared_.is_stopping) {
      if (phase_ != Phase::kPreparing) return close();
      fail(503, "The server is shutting down");
    } else if (Clock::now() > deadline_) {
      if (!stream_ || is_writing_) return close();
      write(format_stream_part(":\n\n", false, framing_), &Connection::poll);
    }
    timer_.expires_after(kTickTime);
    timer_.async_wait([self = shared_from_this()](error_code) { self->tick(); });
  }

  void read_header() {
    phase_ = Phase::kReading;
    framing_ = {};
    parser_.emplace();
    parser_->header_limit(static_cast<uint32_t>(shared_.limits.header_bytes));
    parser_->body_limit(shared_.limits.body_bytes);
    deadline_ = Clock::now() + shared_.limits.idle_time;
    read_some();
  }

  void read_some() {
    beast::http::async_read_some(socket_, buffer_, *parser_,
                                 [self = shared_from_this(), had_header = parser_->is_header_done()](
                                     error_code error, size_t) { self->on_read(error, had_header); });
  }

  void on_read(error_code error, bool had_header) {
    if (phase_ == Phase::kClosed) return;
    if (error) return on_read_error(error);
    if (parser_->is_done()) return dispatch();
    if (!had_header && parser_->is_header_done()) {
      deadline_ = Clock::now() + shared_.limits.transfer_time;
      buffer_.reserve(kReadBytes);  // Beast reads no more at once than the buffer has room for
      if (beast::iequals(parser_->get()[beast::http::field::expect], "100-continue")) {
        return write("HTTP/1.1 100 Continue\r\n\r\n", &Connection::read_some);
      }
    }
    read_some();
  }

  void on_read_error(error_code error) {
    using Error = beast::http::error;
    if (error == Error::body_limit) {
      return fail(413, "The request body is over the limit of " + std::to_string(shared_.limits.body_bytes) + " bytes");
    }
    if (error == Error::header_limit || error == Error::buffer_overflow) {
      return fail(431, "The headers are over the limit of " + std::to_string(shared_.limits.header_bytes) + " bytes");
    }
    const bool is_syntax_error = error.category() == make_error_code(Error::bad_method).category() &&
                                 error != Error::end_of_stream && error != Error::partial_message;
    if (!is_syntax_error) return close();
    fail(400, "Malformed HTTP request: " + error.message());
  }

  Request take_request() {
    auto message = parser_->release();
    const bool is_head = message.method() == beast::http::verb::head;
    framing_ = {.keep_alive = message.keep_alive(), .chunked = message.version() >= 11, .head_only = is_head};
    return {.method = is_head ? "GET" : std::string(message.method_string()),
            .path = std::string(message.target().substr(0, message.target().find('?'))),
            .authorization = std::string(message[beast::http::field::authorization]),
            .x_api_key = std::string(message["X-Api-Key"]),
            .body = std::move(message.body())};
  }

  void dispatch() {
    Request request = take_request();
    phase_ = Phase::kPreparing;
    deadline_ = Clock::time_point::max();
    if (request.body.empty()) return begin(handle(request));
    watch_for_close();
    asio::post(shared_.workers, [self = shared_from_this(), request = std::move(request)]() mutable {
      if (self->phase_ != Phase::kPreparing) return;
      Reply reply = self->handle(request);
      asio::post(self->strand_, [self, reply = std::move(reply)]() mutable { self->begin(std::move(reply)); });
    });
  }

  [[nodiscard]] Reply handle(const Request& request) const {
    try {
      return shared_.handler.handle(request, wake_);
    } catch (const std::exception& error) {
      return shared_.handler.error(500, error.what());
    }
  }

  void begin(Reply reply) {
    if (phase_ != Phase::kPreparing) return;
    if (const auto* response = std::get_if<Response>(&reply)) return send(*response);
    watch_for_close();
    if (auto* deferred = std::get_if<std::unique_ptr<DeferredResponse>>(&reply)) {
      deferred_ = std::move(*deferred);
      return poll();
    }
    stream_ = std::get<std::unique_ptr<EventStream>>(std::move(reply));
    phase_ = Phase::kSending;
    framing_.keep_alive = framing_.keep_alive && framing_.chunked;
    write(format_stream_head(framing_), &Connection::poll);
  }

  void poll() {
    if (is_writing_) return;
    try {
      if (stream_) return poll_stream();
      if (!deferred_) return;
      if (const auto response = deferred_->poll()) send(*response);
    } catch (const std::exception& error) {
      if (phase_ != Phase::kPreparing) return close();  // a stream without its last chunk is an error to the client
      fail(500, error.what());
    }
  }

  void poll_stream() {
    events_.clear();
    const bool is_last = stream_->poll(events_);
    if (is_last) stream_.reset();
    if (is_last || !events_.empty()) {
      write(format_stream_part(events_, is_last, framing_), is_last ? &Connection::end_response : &Connection::poll);
    }
  }

  // Nothing else reads the socket while a reply is made, so this is how a queued or silent request learns that its
  // client has left. Bytes of a pipelined request are kept for the parser.
  void watch_for_close() {
    if (is_watching_ || buffer_.size() >= kReadBytes) return;
    is_watching_ = true;
    socket_.async_wait(tcp::socket::wait_read, [self = shared_from_this()](error_code) { self->on_readable(); });
  }

  void on_readable() {
    is_watching_ = false;
    if (phase_ != Phase::kPreparing && !stream_) return;
    error_code error;
    buffer_.commit(socket_.read_some(buffer_.prepare(kReadBytes), error));
    if (error && error != asio::error::would_block) return close();
    watch_for_close();
  }

  void fail(int status, const std::string& message) {
    framing_.keep_alive = false;
    send(shared_.handler.error(status, message));
  }

  void send(const Response& response) {
    deferred_.reset();
    phase_ = Phase::kSending;
    const auto reason = beast::http::obsolete_reason(beast::http::int_to_status(response.status));
    write(format_response(response, {reason.data(), reason.size()}, framing_), &Connection::end_response);
  }

  void write(std::string bytes, Step next) {
    output_ = std::move(bytes);
    is_writing_ = true;
    deadline_ = Clock::now() + shared_.limits.transfer_time;
    asio::async_write(socket_, asio::buffer(output_), [self = shared_from_this(), next](error_code error, size_t) {
      self->is_writing_ = false;
      if (error || self->phase_ == Phase::kClosed) return self->close();
      if (self->stream_) self->deadline_ = Clock::now() + self->shared_.limits.heartbeat_time;
      (self.get()->*next)();
    });
  }

  void end_response() {
    std::string().swap(output_);
    if (framing_.keep_alive) return read_header();
    error_code ignored;
    socket_.shutdown(tcp::socket::shutdown_send, ignored);
    deadline_ = Clock::now() + kLingerTime;
    drain();
  }

  // Closing with unread input resets the connection, and a client that is still uploading would lose our answer.
  void drain() {
    buffer_.clear();
    socket_.async_read_some(buffer_.prepare(kReadBytes), [self = shared_from_this()](error_code error, size_t) {
      if (error) return self->close();
      self->drain();
    });
  }

  void close() {
    phase_ = Phase::kClosed;
    deferred_.reset();
    stream_.reset();
    error_code ignored;
    socket_.close(ignored);
    timer_.cancel();
  }

  tcp::socket socket_;
  const tcp::socket::executor_type strand_;
  asio::steady_timer timer_;
  Shared& shared_;
  Wake wake_;
  std::atomic<Phase> phase_ = Phase::kReading;  // a worker reads it, to skip a request whose client has left
  Clock::time_point deadline_;
  beast::flat_buffer buffer_{2 * kReadBytes + shared_.limits.header_bytes};
  std::optional<beast::http::request_parser<beast::http::string_body>> parser_;
  Framing framing_;
  std::unique_ptr<DeferredResponse> deferred_;
  std::unique_ptr<EventStream> stream_;
  std::string events_;
  std::string output_;
  bool is_writing_ = false;
  bool is_watching_ = false;
};

}  // namespace

struct Server::Impl {
  Impl(const Handler& handler, const Limits& limits) : shared{handler, limits} {}

  void listen(const std::string& host, int port) {
    try {
      const auto found = tcp::resolver(io).resolve(host, std::to_string(port), tcp::resolver::numeric_service);
      // Clients given "localhost" try IPv4 in the end, but not all of them try IPv6.
      const auto v4 = std::find_if(found.begin(), found.end(), [](auto& e) { return e.endpoint().address().is_v4(); });
      endpoint = (v4 != found.end() ? v4 : found.begin())->endpoint();
      acceptor.open(endpoint.protocol());
      acceptor.set_option(tcp::acceptor::reuse_address(true));
      acceptor.bind(endpoint);
      acceptor.listen(tcp::acceptor::max_listen_connections);
      endpoint = acceptor.local_endpoint();
    } catch (const boost::system::system_error& error) {
      throw std::runtime_error("cannot listen on " + host + " port " + std::to_string(port) + ": " +
                               error.code().message() + "; choose another --host or --port");
    }
  }

  void accept() {
    if (!acceptor.is_open()) return;
    const tcp::socket::executor_type strand = asio::make_strand(io);
    acceptor.async_accept(strand, [this, strand](error_code error, tcp::socket socket) {
      if (error) {  // out of descriptors, most likely: give some connections the time to end
        retry_timer.expires_after(kTickTime);
        return retry_timer.async_wait([this](error_code) { accept(); });
      }
      asio::post(strand,
                 [connection = std::make_shared<Connection>(std::move(socket), shared)] { connection->start(); });
      accept();
    });
  }

  asio::io_context io;
  asio::executor_work_guard<asio::io_context::executor_type> work{io.get_executor()};
  Shared shared;
  tcp::acceptor acceptor{asio::make_strand(io)};
  asio::steady_timer retry_timer{acceptor.get_executor()};
  tcp::endpoint endpoint;
  std::vector<std::jthread> threads;
};

Server::Server(const std::string& host, int port, const Handler& handler, const Limits& limits)
    : impl_(std::make_unique<Impl>(handler, limits)) {
  impl_->listen(host, port);
  impl_->accept();
  for (unsigned i = count_threads(kMaxSocketThreads); i > 0; --i)
    impl_->threads.emplace_back([this] { impl_->io.run(); });
}

// Each connection closes at its next tick, and the threads end when none is left.
Server::~Server() {
  impl_->shared.is_stopping = true;
  asio::post(impl_->acceptor.get_executor(), [this] { impl_->acceptor.close(); });
  impl_->shared.workers.join();
  impl_->work.reset();
  impl_->threads.clear();
}

int Server::port() const { return impl_->endpoint.port(); }

std::string Server::url() const {
  std::ostringstream text;
  text << "http://" << impl_->endpoint;
  return text.str();
}

}  // namespace outrider::server::http
