// What a real model cannot be made to show: deadlines, back-pressure, and handlers that fail.
#include <arpa/inet.h>
#include <sys/socket.h>
#include <unistd.h>

#include <array>
#include <atomic>
#include <thread>

#include "server/http/server.h"
#include "tests/catch.h"

namespace outrider::server::http {
namespace {

using namespace std::chrono_literals;

constexpr size_t kEventBytes = size_t{1} << 20U;

class Client {
 public:
  Client(const Server& server, const std::string& bytes) : socket_(::socket(AF_INET, SOCK_STREAM, 0)) {
    const sockaddr_in address{AF_INET, htons(static_cast<uint16_t>(server.port())), {htonl(INADDR_LOOPBACK)}};
    const timeval patience{60, 0};
    setsockopt(socket_, SOL_SOCKET, SO_RCVTIMEO, &patience, sizeof patience);
    REQUIRE(connect(socket_, reinterpret_cast<const sockaddr*>(&address), sizeof address) == 0);
    write(bytes);
  }
  Client(const Client&) = delete;
  Client& operator=(const Client&) = delete;
  ~Client() { close(socket_); }

  void write(const std::string& bytes) const {
    REQUIRE(send(socket_, bytes.data(), bytes.size(), MSG_NOSIGNAL) == std::ssize(bytes));
  }

  // Without `last`, until the server closes the connection.
  [[nodiscard]] std::string read(std::string_view last = {}) const {
    std::string text;
    std::array<char, 4096> buffer{};
    while (last.empty() || text.find(last) == std::string::npos) {
      const ssize_t num_bytes = recv(socket_, buffer.data(), buffer.size(), 0);
      REQUIRE(num_bytes >= 0);
      if (num_bytes == 0) break;
      text.append(buffer.data(), num_bytes);
    }
    return text;
  }

 private:
  int socket_;
};

class Stream final : public EventStream {
 public:
  explicit Stream(std::function<bool(std::string&)> on_poll) : on_poll_(std::move(on_poll)) {}
  bool poll(std::string& events) override { return on_poll_(events); }

 private:
  std::function<bool(std::string&)> on_poll_;
};

struct TestHandler final : Handler {
  Reply handle(const Request& request, const Wake& /*wake*/) const override {
    if (request.path == "/throw") throw std::runtime_error("thrown");
    if (request.path == "/silent") return std::make_unique<Stream>([](std::string&) { return false; });
    if (request.path != "/flood") return Response{.body = "<" + request.body + ">"};
    const std::shared_ptr<void> on_destroy(nullptr, [this](void*) { is_flood_over = true; });
    return std::make_unique<Stream>([this, on_destroy](std::string& events) {
      events.append(kEventBytes, 'x');
      return ++num_flood_polls == 1000;
    });
  }

  Response error(int status, const std::string& message) const override { return {status, "<" + message + ">"}; }

  mutable std::atomic<int> num_flood_polls = 0;
  mutable std::atomic<bool> is_flood_over = false;
};

TEST_CASE("an idle or half-sent request is closed") {
  const TestHandler handler;
  const Server server("127.0.0.1", 0, handler, {.idle_time = 1ms, .transfer_time = 1ms});
  const Client idle(server, "");
  const Client in_header(server, "GET / HT");
  const Client in_body(server, "POST / HTTP/1.1\r\nContent-Length: 5\r\n\r\nab");
  CHECK(idle.read() + in_header.read() + in_body.read() == "");
}

TEST_CASE("a stream is not polled past what its reader takes, and ends if the reader stalls") {
  const TestHandler handler;
  const Server server("127.0.0.1", 0, handler, {.transfer_time = 200ms});
  const Client client(server, "GET /flood HTTP/1.1\r\n\r\n");
  for (int i = 0; i < 6000 && !handler.is_flood_over; ++i) std::this_thread::sleep_for(10ms);
  CHECK(handler.is_flood_over);
  CHECK(handler.num_flood_polls < 100);  // the kernel's buffers take a few
}

TEST_CASE("a silent stream gets comments") {
  const TestHandler handler;
  const Server server("127.0.0.1", 0, handler, {.heartbeat_time = 1ms});
  const std::string two_comments = "3\r\n:\n\n\r\n3\r\n:\n\n\r\n";
  CHECK_THAT(Client(server, "GET /silent HTTP/1.1\r\n\r\n").read(two_comments), ContainsSubstring(two_comments));
}

TEST_CASE("pipelined requests are answered in order, also past a handler that throws") {
  const TestHandler handler;
  const Server server("127.0.0.1", 0, handler);
  const auto post = [](const std::string& path, char body) {
    return "POST " + path + " HTTP/1.1\r\nContent-Length: 1\r\n\r\n" + body;
  };
  const Client client(server, post("/", 'a') + post("/throw", 'b'));
  client.write(post("/", 'c'));
  const std::string replies = client.read("<c>");
  CHECK(replies.find("<a>") < replies.find("HTTP/1.1 500"));
  CHECK(replies.find("<thrown>") < replies.find("<c>"));
}

}  // namespace
}  // namespace outrider::server::http
