#include "server/http/server.h"

#include <algorithm>
#include <cerrno>
#include <list>
#include <system_error>
#include <thread>

#include "server/http/connection.h"
#include "server/http/tls.h"

namespace outrider::server::http {
namespace {

constexpr auto kTickTime = std::chrono::milliseconds(250);
constexpr auto kAcceptPauseTime = std::chrono::milliseconds(20);
constexpr auto kTimeBetweenWarnings = std::chrono::minutes(1);
constexpr unsigned kMaxSocketThreads = 4;
constexpr unsigned kMaxReplyThreads = 4;
constexpr unsigned kMaxWorkerThreads = 16;

unsigned count_threads(unsigned most) { return std::clamp(std::thread::hardware_concurrency(), 2U, most); }

}  // namespace

// A socket thread and its connections.
struct Lane {
  Lane() {
    loop.post([this] { tick(); });
  }
  ~Lane() { loop.finish(); }

  void add(std::shared_ptr<Connection> connection) {
    loop.post([this, connection = std::move(connection)] { connections.emplace_back(connection)->start(); });
  }

  void tick() {
    const auto now = Connection::Clock::now();
    for (const auto& connection : connections) connection->check_time(now);
    std::erase_if(connections, [](const auto& connection) { return connection->is_closed(); });
    loop.post_after(kTickTime, [this] { tick(); });
  }

  void abort() {
    loop.post([this] {
      for (const auto& connection : connections) connection->abort();
    });
  }

  EventLoop loop{"http-socket", 1};
  std::vector<std::shared_ptr<Connection>> connections;
};

struct Entrance {
  Entrance(Listener opened, EventLoop& loop) : listener(std::move(opened)), watch(loop, listener.descriptor()) {}

  Listener listener;
  Watch watch;
};

struct Server::Impl {
  Impl(const Handler& handler, ServerOptions chosen)
      : options(std::move(chosen)),
        shared{.handler = handler,
               .limits = options.limits,
               .workers = {"http-worker",
                           options.num_workers > 0 ? options.num_workers : count_threads(kMaxWorkerThreads)},
               .repliers = {"http-reply", count_threads(kMaxReplyThreads)}} {}

  // Takes one client, and comes back for the next.
  void accept(Entrance& entrance) {
    if (shared.is_draining && entrance.listener.is_inherited()) return;
    const Task again = [this, &entrance] { accept(entrance); };
    const size_t limit = shared.limits.num_connections;
    if (shared.num_connections >= limit + shared.limits.num_spare_connections()) {
      return door.post_after(kAcceptPauseTime, again);
    }
    Descriptor socket = entrance.listener.accept();
    const int error = socket ? 0 : errno;
    shared.is_out_of_descriptors = error == EMFILE || error == ENFILE;
    if (error == EAGAIN) return entrance.watch.wait(Readiness::kReadable, again);
    if (error != 0 && error != ECONNABORTED) {
      warn("cannot accept a connection: " + std::generic_category().message(error) + "; new clients wait");
      return door.post_after(kAcceptPauseTime, again);
    }
    if (socket) admit(std::move(socket), /*is_spare=*/shared.num_connections >= limit);
    door.post(again);
  }

  void admit(Descriptor socket, bool is_spare) {
    if (is_spare) warn("all " + std::to_string(shared.limits.num_connections) + " of --max-connections are in use");
    Lane& lane = lanes[num_admitted++ % lanes.size()];
    try {
      auto transport = options.tls != nullptr ? options.tls->wrap(std::move(socket))
                                              : std::make_unique<Transport>(std::move(socket));
      lane.add(std::make_shared<Connection>(std::move(transport), Share(shared.num_connections, 1), is_spare, lane.loop,
                                            shared));
    } catch (const std::exception& error) {
      warn(std::string("cannot serve a connection: ") + error.what());
    }
  }

  void warn(const std::string& message) {
    const auto now = Connection::Clock::now();
    if (!options.on_warning || now < next_warning) return;
    next_warning = now + kTimeBetweenWarnings;
    options.on_warning(message);
  }

  ServerOptions options;
  Shared shared;
  std::vector<Lane> lanes{count_threads(kMaxSocketThreads)};
  EventLoop door{"http-accept", 1};  // what follows is its thread's
  std::list<Entrance> entrances;
  size_t num_admitted = 0;
  Connection::Clock::time_point next_warning;
};

Server::Server(std::vector<Listener> listeners, const Handler& handler, ServerOptions options)
    : impl_(std::make_unique<Impl>(handler, std::move(options))) {
  for (Listener& listener : listeners) impl_->entrances.emplace_back(std::move(listener), impl_->door);
  for (Entrance& entrance : impl_->entrances) impl_->door.post([this, &entrance] { impl_->accept(entrance); });
}

Server::~Server() { stop(); }

void Server::start_draining() { impl_->shared.is_draining = true; }

size_t Server::num_open_requests() const { return impl_->shared.num_open_requests; }

void Server::stop() {
  impl_->door.finish();
  impl_->entrances.clear();
  for (Lane& lane : impl_->lanes) lane.abort();
  while (impl_->shared.num_connections > 0) std::this_thread::sleep_for(std::chrono::milliseconds(1));
  impl_->shared.workers.finish();
  impl_->shared.repliers.finish();
  for (Lane& lane : impl_->lanes) lane.loop.finish();
}

}  // namespace outrider::server::http
