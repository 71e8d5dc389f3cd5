#include "server/hub/http_get.h"

#include <curl/curl.h>

#include <array>
#include <cctype>
#include <exception>
#include <memory>

#include "server/hub/text.h"

namespace outrider::hub {
namespace {

[[noreturn]] void throw_for_status(long status, bool has_token) {
  const std::string answer = "the hub answered HTTP " + std::to_string(status);
  if (status == 408 || status == 429 || status >= 500) throw TransientError(answer + "; try again later");
  if (status == 404) throw NotFoundError(answer + ", not found; check the repository's name");
  if (status != 401 && status != 403) throw HubError(answer);
  throw HubError(answer + "; check the repository's name, and if it is private or gated, " +
                 (has_token ? "that your token has access" : "set HF_TOKEN"));
}

class Transfer {
 public:
  Transfer(const HubSettings& settings, const HttpRequest& request) : settings_(settings), request_(request) {
    if (handle_ == nullptr) throw HubError("cannot start libcurl");
    set(CURLOPT_URL, (settings.endpoint + request.target).c_str());
    set(CURLOPT_USERAGENT, "outrider/" OUTRIDER_VERSION);
    set(CURLOPT_PROTOCOLS_STR, "http,https");
    set(CURLOPT_FOLLOWLOCATION, 1L);
    set(CURLOPT_MAXREDIRS, 10L);
    set(CURLOPT_REDIR_PROTOCOLS_STR, lowercase(settings.endpoint).starts_with("https:") ? "https" : "http,https");
    set(CURLOPT_FAILONERROR, 1L);
    set(CURLOPT_NOSIGNAL, 1L);
    set(CURLOPT_CONNECTTIMEOUT, long{request.timeout_s});
    set(CURLOPT_LOW_SPEED_LIMIT, 1L);
    set(CURLOPT_LOW_SPEED_TIME, long{request.timeout_s});
    set(CURLOPT_BUFFERSIZE, 1L << 19);
    set(CURLOPT_ERRORBUFFER, error_text_.data());
    set(CURLOPT_WRITEFUNCTION, &Transfer::write);
    set(CURLOPT_WRITEDATA, this);
    if (!settings.ca_file.empty()) set(CURLOPT_CAINFO, settings.ca_file.c_str());
    if (request.first_byte > 0) set(CURLOPT_RANGE, (std::to_string(request.first_byte) + "-").c_str());
    if (!settings.token.empty()) {
      // libcurl keeps credentials from any other scheme, host or port that a redirect names.
      set(CURLOPT_HTTPAUTH, CURLAUTH_BEARER);
      set(CURLOPT_XOAUTH2_BEARER, settings.token.c_str());
    }
  }

  std::string perform() {
    const CURLcode result = curl_easy_perform(handle_.get());
    if (failure_) std::rethrow_exception(failure_);
    if (result != CURLE_OK && result != CURLE_HTTP_RETURNED_ERROR) {
      throw TransientError(std::string("the connection to the hub failed: ") +
                           (error_text_[0] != '\0' ? error_text_.data() : curl_easy_strerror(result)));
    }
    if (!succeeded()) throw_for_status(status(), !settings_.token.empty());
    curl_header* link = nullptr;
    return curl_easy_header(handle_.get(), "Link", 0, CURLH_HEADER, -1, &link) == CURLHE_OK ? link->value : "";
  }

 private:
  template <typename T>
  void set(CURLoption option, T value) {
    if (const CURLcode result = curl_easy_setopt(handle_.get(), option, value); result != CURLE_OK) {
      throw HubError(std::string("libcurl refused a setting: ") + curl_easy_strerror(result));
    }
  }

  [[nodiscard]] long status() const {
    long code = 0;
    curl_easy_getinfo(handle_.get(), CURLINFO_RESPONSE_CODE, &code);
    return code;
  }

  [[nodiscard]] bool succeeded() const { return status() == 200 || status() == 206; }

  // No exception may unwind through libcurl's C frames.
  static size_t write(char* data, size_t /*always_one*/, size_t num_bytes, void* context) {
    auto& self = *static_cast<Transfer*>(context);
    if (!self.succeeded()) return num_bytes;
    try {
      const uint64_t first_byte = self.status() == 206 ? self.request_.first_byte : 0;
      self.request_.on_data(first_byte + self.received_bytes_, {data, num_bytes});
      self.received_bytes_ += num_bytes;
      return num_bytes;
    } catch (...) {
      self.failure_ = std::current_exception();
      return 0;
    }
  }

  const HubSettings& settings_;
  const HttpRequest& request_;
  std::array<char, CURL_ERROR_SIZE> error_text_{};
  std::unique_ptr<CURL, decltype(&curl_easy_cleanup)> handle_{curl_easy_init(), curl_easy_cleanup};
  std::exception_ptr failure_;
  uint64_t received_bytes_ = 0;
};

}  // namespace

std::string http_get(const HubSettings& settings, const HttpRequest& request) {
  return Transfer(settings, request).perform();
}

std::string escape_path(std::string_view path) {
  constexpr std::string_view kHexDigits = "0123456789ABCDEF";
  constexpr std::string_view kPlain = "/-._~";
  std::string result;
  for (const char character : path) {
    const auto byte = static_cast<unsigned char>(character);
    if (std::isalnum(byte) != 0 || kPlain.find(character) != std::string_view::npos) {
      result += character;
    } else {
      result += {'%', kHexDigits[byte / 16], kHexDigits[byte % 16]};
    }
  }
  return result;
}

}  // namespace outrider::hub
