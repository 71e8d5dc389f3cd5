// The subcommands. Each takes the arguments after its name and returns the exit status.
#pragma once

#include <string>
#include <vector>

namespace outrider::cli {

int run_serve(const std::vector<std::string>& arguments);
int run_chat(const std::vector<std::string>& arguments);
int run_fetch(const std::vector<std::string>& arguments);
int run_inspect(const std::vector<std::string>& arguments);
int run_bench(const std::vector<std::string>& arguments);
int run_perplexity(const std::vector<std::string>& arguments);
int run_quantize(const std::vector<std::string>& arguments);
int run_selftest(const std::vector<std::string>& arguments);

}  // namespace outrider::cli
