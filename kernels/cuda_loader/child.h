// Runs this program again, for work that may crash or hang.
#pragma once

#include <sys/types.h>

#include <chrono>
#include <functional>
#include <string>
#include <string_view>
#include <vector>

namespace outrider::kernels {

struct ChildOutcome {
  // Empty if it exited with status 0. Otherwise it continues "the child ...": "crashed (Aborted)".
  std::string failure;
  std::string report;  // what it gave to report_to_parent
  std::string log;     // its standard output and error
};

// Safe in a program with threads. The child inherits no socket, and is killed at the time limit. `while_running` is
// called with its id about once a millisecond.
ChildOutcome run_child(const std::vector<std::string>& arguments, std::chrono::seconds time_limit,
                       const std::function<void(pid_t)>& while_running = {});

// For the child. The report is not buffered, so the parent has it even after a crash.
void report_to_parent(std::string_view text);
void end_with_parent();

}  // namespace outrider::kernels
