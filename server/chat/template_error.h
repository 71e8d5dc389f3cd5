// How a chat template fails.
#pragma once

#include <stdexcept>

namespace outrider::server {

// The message is the template's own, if it called raise_exception; otherwise it begins with the line at fault.
class TemplateError : public std::runtime_error {
 public:
  using std::runtime_error::runtime_error;
};

}  // namespace outrider::server
