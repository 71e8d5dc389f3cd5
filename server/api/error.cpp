#include "server/api/error.h"

#include <nlohmann/json.hpp>

#include "server/api/json.h"

namespace outrider::server::api {
namespace {

const char* type_of(int status) {
  switch (status) {
    case 401:
      return "authentication_error";
    case 404:
      return "not_found_error";
    case 501:
      return "not_supported_error";
    case 503:
      return "unavailable_error";
    default:
      return status < 500 ? "invalid_request_error" : "server_error";
  }
}

const char* anthropic_type_of(int status) {
  if (status < 500) return type_of(status);
  return status == 503 ? "overloaded_error" : "api_error";
}

}  // namespace

ApiError ApiError::bad_field(const std::string& field, const std::string& complaint) {
  ApiError error(400, "'" + field + "' " + complaint);
  error.field_ = field;
  return error;
}

ApiError ApiError::unsupported(const std::string& field) {
  return bad_field(field, "asks for a feature that this server does not support; leave it out");
}

// Clients look for llama-server's phrase or for OpenAI's to know that they should shorten a conversation.
ApiError ApiError::prompt_too_long(size_t num_prompt_tokens, int context_tokens) {
  ApiError error(400, "The request (at least " + std::to_string(num_prompt_tokens) +
                          " tokens) exceeds the available context size: the maximum context length is " +
                          std::to_string(context_tokens) + " tokens, the reply included");
  error.num_prompt_tokens_ = num_prompt_tokens;
  error.context_tokens_ = context_tokens;
  return error;
}

ApiError ApiError::input_too_long(const std::string& field, const std::string& size, const std::string& limit,
                                  size_t num_prompt_tokens, int context_tokens) {
  ApiError error = bad_field(field, "(" + size + ") exceeds the available context size: " + limit);
  error.num_prompt_tokens_ = num_prompt_tokens;
  error.context_tokens_ = context_tokens;
  return error;
}

http::Response ApiError::response() const {
  Json error = {{"code", status_}, {"message", what()}, {"type", type_of(status_)}, {"param", nullptr}};
  if (!field_.empty()) error["param"] = field_;
  if (context_tokens_ > 0) {
    error["type"] = "exceed_context_size_error";
    error["n_prompt_tokens"] = num_prompt_tokens_;
    error["n_ctx"] = context_tokens_;
  }
  return {.status = status_, .body = to_text({{"error", std::move(error)}})};
}

http::Response ApiError::anthropic_response() const {
  std::string message = what();
  if (context_tokens_ > 0) {  // Claude Code shortens a conversation on reading Anthropic's phrase
    message = "prompt is too long: " + std::to_string(num_prompt_tokens_) + " tokens > " +
              std::to_string(context_tokens_ - 1) + " maximum. " + message;
  }
  const Json error = {{"type", anthropic_type_of(status_)}, {"message", std::move(message)}};
  return {.status = status_, .body = to_text({{"type", "error"}, {"error", error}})};
}

std::string quote(std::string_view word) {
  constexpr size_t kMaxBytes = 100;
  return '"' + std::string(word.substr(0, kMaxBytes)) + (word.size() > kMaxBytes ? "...\"" : "\"");
}

}  // namespace outrider::server::api
