#include "server/http/event_loop.h"

#include <pthread.h>

#include <boost/asio/io_context.hpp>
#include <boost/asio/posix/basic_stream_descriptor.hpp>
#include <boost/asio/post.hpp>
#include <boost/asio/steady_timer.hpp>
#include <thread>
#include <vector>

namespace outrider::server::http {

namespace asio = boost::asio;
using Executor = asio::io_context::executor_type;

struct EventLoop::Impl {
  explicit Impl(unsigned num_threads) : io(static_cast<int>(num_threads)) {}
  // Also for a constructor that could not start all its threads.
  ~Impl() { io.stop(); }

  asio::io_context io;
  asio::executor_work_guard<Executor> work{io.get_executor()};
  std::vector<std::jthread> threads;
};

EventLoop::EventLoop(const char* name, unsigned num_threads) : impl_(std::make_unique<Impl>(num_threads)) {
  for (unsigned i = 0; i < num_threads; ++i) {
    impl_->threads.emplace_back([name, &io = impl_->io] {
      pthread_setname_np(pthread_self(), name);
      io.run();
    });
  }
}

EventLoop::~EventLoop() = default;

void EventLoop::post(Task task) { asio::post(impl_->io, std::move(task)); }

void EventLoop::post_after(std::chrono::milliseconds delay, Task task) {
  using Clock = std::chrono::steady_clock;
  using Timer = asio::basic_waitable_timer<Clock, asio::wait_traits<Clock>, Executor>;
  const auto timer = std::make_shared<Timer>(impl_->io.get_executor(), delay);
  timer->async_wait([timer, task = std::move(task)](boost::system::error_code) { task(); });
}

void EventLoop::finish() {
  post([this] { impl_->io.stop(); });
  impl_->threads.clear();
}

struct Watch::Impl {
  asio::posix::basic_stream_descriptor<Executor> descriptor;
};

Watch::Watch(EventLoop& loop, int descriptor) : impl_(new Impl{{loop.impl_->io.get_executor(), descriptor}}) {}

Watch::~Watch() { impl_->descriptor.release(); }

void Watch::wait(Readiness readiness, Task task) {
  using Base = asio::posix::descriptor_base;
  impl_->descriptor.async_wait(readiness == Readiness::kReadable ? Base::wait_read : Base::wait_write,
                               [task = std::move(task)](boost::system::error_code) { task(); });
}

}  // namespace outrider::server::http
