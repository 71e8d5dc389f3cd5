#include <curl/curl.h>

#include <array>
#include <exception>
#include <stdexcept>
#include <utility>

#include "server/cli/chat_link.h"

namespace outrider::cli {
namespace {

std::string completions_url(std::string url) {
  while (url.ends_with('/')) url.pop_back();
  if (url.ends_with("/chat/completions")) return url;
  return url + (url.ends_with("/v1") ? "" : "/v1") + "/chat/completions";
}

// It follows no redirect, so the key and the conversation go only where the user said.
class RemoteLink final : public ChatLink {
 public:
  RemoteLink(const std::string& url, const std::string& key) {
    constexpr long kConnectSeconds = 30;
    if (!handle_ || !headers_) throw std::runtime_error("cannot start libcurl");
    set(CURLOPT_URL, completions_url(url).c_str());
    set(CURLOPT_PROTOCOLS_STR, "http,https");
    set(CURLOPT_USERAGENT, "outrider/" OUTRIDER_VERSION);
    set(CURLOPT_HTTPHEADER, headers_.get());
    set(CURLOPT_NOSIGNAL, 1L);
    set(CURLOPT_CONNECTTIMEOUT, kConnectSeconds);
    set(CURLOPT_ERRORBUFFER, error_text_.data());
    set(CURLOPT_WRITEFUNCTION, &RemoteLink::on_data);
    set(CURLOPT_WRITEDATA, this);
    set(CURLOPT_XFERINFOFUNCTION, &RemoteLink::on_progress);
    set(CURLOPT_XFERINFODATA, this);
    set(CURLOPT_NOPROGRESS, 0L);
    if (key.empty()) return;
    set(CURLOPT_HTTPAUTH, CURLAUTH_BEARER);
    set(CURLOPT_XOAUTH2_BEARER, key.c_str());
  }

  std::optional<ChatRefusal> post(const ChatExchange& exchange) override {
    exchange_ = &exchange;
    refusal_body_.clear();
    set(CURLOPT_POSTFIELDS, exchange.body.c_str());
    const CURLcode result = curl_easy_perform(handle_.get());
    if (failure_) std::rethrow_exception(std::exchange(failure_, nullptr));
    if (exchange.is_stopped()) return std::nullopt;
    if (status() >= 300) return ChatRefusal{static_cast<int>(status()), refusal_body_};
    if (result == CURLE_OK) return std::nullopt;
    throw std::runtime_error(std::string("the connection to the server failed: ") +
                             (error_text_[0] != '\0' ? error_text_.data() : curl_easy_strerror(result)));
  }

 private:
  template <typename T>
  void set(CURLoption option, T value) {
    if (const CURLcode result = curl_easy_setopt(handle_.get(), option, value); result != CURLE_OK) {
      throw std::runtime_error(std::string("libcurl refused a setting: ") + curl_easy_strerror(result));
    }
  }

  [[nodiscard]] long status() const {
    long code = 0;
    curl_easy_getinfo(handle_.get(), CURLINFO_RESPONSE_CODE, &code);
    return code;
  }

  // Taking fewer bytes than were given ends the transfer. No exception may unwind through libcurl's C frames.
  static size_t on_data(char* data, size_t /*always_one*/, size_t num_bytes, void* context) {
    constexpr size_t kMaxRefusalBytes = 1 << 16;
    auto& self = *static_cast<RemoteLink*>(context);
    try {
      if (self.status() >= 300)
        return self.refusal_body_.append(data, num_bytes).size() < kMaxRefusalBytes ? num_bytes : 0;
      self.exchange_->on_events({data, num_bytes});
      return num_bytes;
    } catch (...) {
      self.failure_ = std::current_exception();
      return 0;
    }
  }

  static int on_progress(void* context, curl_off_t, curl_off_t, curl_off_t, curl_off_t) {
    return static_cast<RemoteLink*>(context)->exchange_->is_stopped() ? 1 : 0;
  }

  std::array<char, CURL_ERROR_SIZE> error_text_{};
  std::unique_ptr<curl_slist, decltype(&curl_slist_free_all)> headers_{
      curl_slist_append(nullptr, "Content-Type: application/json"), curl_slist_free_all};
  std::unique_ptr<CURL, decltype(&curl_easy_cleanup)> handle_{curl_easy_init(), curl_easy_cleanup};
  const ChatExchange* exchange_ = nullptr;  // during a post
  std::string refusal_body_;
  std::exception_ptr failure_;
};

}  // namespace

std::unique_ptr<ChatLink> link_to_server(const std::string& url, const std::string& key) {
  return std::make_unique<RemoteLink>(url, key);
}

}  // namespace outrider::cli
