#include <cstdlib>
#include <iostream>

#include "config/flag_set.h"
#include "server/cli/commands.h"
#include "server/hub/fetch_model.h"

namespace outrider::cli {

int run_fetch(const std::vector<std::string>& arguments) {
  if (arguments.size() == 1 && !arguments.front().starts_with('-')) {
    std::cout << hub::fetch_model(arguments.front()).string() << '\n';
    return EXIT_SUCCESS;
  }
  const bool is_asked = arguments.size() == 1 && (arguments.front() == "--help" || arguments.front() == "-h");
  (is_asked ? std::cout : std::cerr) << "Download a model into the Hugging Face cache, and print its path.\n"
                                        "Usage: outrider fetch OWNER/REPO[:QUANT]\n";
  return is_asked ? EXIT_SUCCESS : config::kUsageError;
}

}  // namespace outrider::cli
