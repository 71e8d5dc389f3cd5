// A failure that is told to the client, in the shape that its dialect reads.
#pragma once

#include <cstddef>
#include <stdexcept>
#include <string>
#include <string_view>

#include "server/http/handler.h"

namespace outrider::server::api {

class ApiError : public std::runtime_error {
 public:
  ApiError(int status, const std::string& message) : std::runtime_error(message), status_(status) {}

  // A 400 that reads "'<field>' <complaint>".
  static ApiError bad_field(const std::string& field, const std::string& complaint);
  // Ignoring the field would change the answer. It is a 400 because the SDKs send a request again after any 5xx.
  static ApiError unsupported(const std::string& field);
  static ApiError prompt_too_long(size_t num_prompt_tokens, int context_tokens);
  // The same for one input of an embedding or a rank: "'<field>' (<size>) exceeds ...: <limit>".
  static ApiError input_too_long(const std::string& field, const std::string& size, const std::string& limit,
                                 size_t num_prompt_tokens, int context_tokens);

  // In OpenAI's shape, with llama-server's codes and types.
  [[nodiscard]] http::Response response() const;
  [[nodiscard]] http::Response anthropic_response() const;

 private:
  int status_;
  std::string field_;
  size_t num_prompt_tokens_ = 0;  // these two only for a prompt that is too long
  int context_tokens_ = 0;
};

// A client's word for a message: in quotes, and cut if it is long.
[[nodiscard]] std::string quote(std::string_view word);

}  // namespace outrider::server::api
