// How a chat template fails.
#pragma once

#include <stdexcept>

namespace outrider::server {

// The message is the template's own, if it called raise_exception; otherwise it begins with the line at fault.
class TemplateError : public std::runtime_error {
 public:
  using std::runtime_error::runtime_error;
};

// Rendering took too much time or memory, so trying again with a like conversation is no use.
class TemplateLimitError : public TemplateError {
 public:
  using TemplateError::TemplateError;
};

}  // namespace outrider::server
