#include "kernels/cuda_loader/child.h"

#include <fcntl.h>
#include <spawn.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

#include <array>
#include <cerrno>
#include <csignal>
#include <cstring>
#include <optional>
#include <system_error>
#include <thread>

namespace outrider::kernels {
namespace {

constexpr int kReportDescriptor = 3;
// A process that is stuck inside the driver outlives even SIGKILL, and is then left behind.
constexpr std::chrono::seconds kTimeToDie{5};

// Unlike a pipe, it never makes its writer wait.
class MemoryFile {
 public:
  MemoryFile() {
    const int lowest = memfd_create("outrider-child", MFD_CLOEXEC);
    if (lowest < 0) throw std::system_error(errno, std::generic_category());
    descriptor_ = fcntl(lowest, F_DUPFD_CLOEXEC, kReportDescriptor + 1);  // clear of the numbers that the child uses
    close(lowest);
    if (descriptor_ < 0) throw std::system_error(EMFILE, std::generic_category());
  }
  MemoryFile(const MemoryFile&) = delete;
  MemoryFile& operator=(const MemoryFile&) = delete;
  ~MemoryFile() { close(descriptor_); }

  [[nodiscard]] int descriptor() const { return descriptor_; }

  [[nodiscard]] std::string text() const {
    std::string all;
    std::array<char, 4096> block{};
    while (true) {
      const ssize_t num_bytes = pread(descriptor_, block.data(), block.size(), std::ssize(all));
      if (num_bytes <= 0) return all;
      all.append(block.data(), num_bytes);
    }
  }

 private:
  int descriptor_ = -1;
};

pid_t spawn_self(std::vector<std::string> arguments, const MemoryFile& report, const MemoryFile& log) {
  std::vector<char*> argv{program_invocation_name};
  for (std::string& argument : arguments) argv.push_back(argument.data());
  argv.push_back(nullptr);

  posix_spawn_file_actions_t actions;
  posix_spawn_file_actions_init(&actions);
  posix_spawn_file_actions_adddup2(&actions, log.descriptor(), STDOUT_FILENO);
  posix_spawn_file_actions_adddup2(&actions, log.descriptor(), STDERR_FILENO);
  posix_spawn_file_actions_adddup2(&actions, report.descriptor(), kReportDescriptor);
  posix_spawn_file_actions_addclosefrom_np(&actions, kReportDescriptor + 1);
  pid_t child = 0;
  const int error = posix_spawn(&child, "/proc/self/exe", &actions, nullptr, argv.data(), environ);
  posix_spawn_file_actions_destroy(&actions);
  if (error != 0) throw std::system_error(error, std::generic_category());
  return child;
}

// The status as waitpid gives it, or nothing if the child still runs at the limit.
std::optional<int> wait_for_child(pid_t child, std::chrono::seconds limit,
                                  const std::function<void(pid_t)>& while_running) {
  const auto deadline = std::chrono::steady_clock::now() + limit;
  while (true) {
    int status = 0;  // and so it stays where SIGCHLD is ignored, since the system then keeps none
    if (waitpid(child, &status, WNOHANG) != 0) return status;
    if (std::chrono::steady_clock::now() >= deadline) return std::nullopt;
    if (while_running) while_running(child);
    std::this_thread::sleep_for(std::chrono::milliseconds(1));
  }
}

std::string failure_of(int status) {
  if (WIFSIGNALED(status)) {
    const int number = WTERMSIG(status);
    return std::string(number == SIGKILL ? "was killed" : "crashed") + " (signal " + std::to_string(number) + ", " +
           strsignal(number) + ")";
  }
  return WEXITSTATUS(status) == 0 ? "" : "exited with status " + std::to_string(WEXITSTATUS(status));
}

}  // namespace

ChildOutcome run_child(const std::vector<std::string>& arguments, std::chrono::seconds time_limit,
                       const std::function<void(pid_t)>& while_running) {
  try {
    const MemoryFile report;
    const MemoryFile log;
    const pid_t child = spawn_self(arguments, report, log);
    if (const std::optional<int> status = wait_for_child(child, time_limit, while_running)) {
      return {failure_of(*status), report.text(), log.text()};
    }
    kill(child, SIGKILL);
    wait_for_child(child, kTimeToDie, {});
    return {"did not finish in " + std::to_string(time_limit.count()) + " s", report.text(), log.text()};
  } catch (const std::system_error& error) {
    return {.failure = std::string("could not be started (") + error.what() + ")"};
  }
}

void report_to_parent(std::string_view text) {
  while (!text.empty()) {
    const ssize_t num_bytes = write(kReportDescriptor, text.data(), text.size());
    if (num_bytes <= 0) return;
    text.remove_prefix(num_bytes);
  }
}

void end_with_parent() { prctl(PR_SET_PDEATHSIG, SIGKILL); }

}  // namespace outrider::kernels
