#include "server/http/tls.h"

#include <openssl/err.h>
#include <openssl/ssl.h>

#include <stdexcept>
#include <system_error>
#include <tuple>

#include "server/http/wire.h"

namespace outrider::server::http {
namespace {

// The first error in OpenSSL's queue is the cause, and the others are its consequences.
[[noreturn]] void throw_tls_error(const std::string& what, const std::string& remedy = {}) {
  const auto code = ERR_get_error();
  ERR_clear_error();
  const char* reason = ERR_reason_error_string(code);
  std::string cause = reason != nullptr ? reason : "unknown cause";
  if (ERR_SYSTEM_ERROR(code)) cause = std::generic_category().message(ERR_GET_REASON(code));
  throw std::runtime_error(what + ": " + cause + (remedy.empty() ? "" : "; ") + remedy);
}

class TlsTransport final : public Transport {
 public:
  TlsTransport(Descriptor socket, SSL_CTX* context) : Transport(std::move(socket)), ssl_(SSL_new(context), SSL_free) {
    if (!ssl_ || SSL_set_fd(ssl_.get(), descriptor()) != 1) throw_tls_error("cannot start TLS");
    SSL_set_accept_state(ssl_.get());
  }

  Transfer read(std::span<char> buffer) override {
    size_t num_bytes = 0;
    ERR_clear_error();
    return SSL_read_ex(ssl_.get(), buffer.data(), buffer.size(), &num_bytes) == 1 ? Transfer{num_bytes} : failure();
  }

  Transfer write(std::string_view bytes) override {
    size_t num_bytes = 0;
    ERR_clear_error();
    return SSL_write_ex(ssl_.get(), bytes.data(), bytes.size(), &num_bytes) == 1 ? Transfer{num_bytes} : failure();
  }

  void end_output() override {
    SSL_shutdown(ssl_.get());
    Transport::end_output();
  }

 private:
  Transfer failure() {
    const int error = SSL_get_error(ssl_.get(), 0);
    if (error == SSL_ERROR_WANT_READ) return {.awaited = Readiness::kReadable};
    if (error == SSL_ERROR_WANT_WRITE) return {.awaited = Readiness::kWritable};
    if (error == SSL_ERROR_SSL && ERR_GET_REASON(ERR_peek_error()) == SSL_R_HTTP_REQUEST) refuse_plain_http();
    return {};
  }

  void refuse_plain_http() {
    const Response hint{.status = 400, .body = "This port takes https://, not http://\n", .content_type = "text/plain"};
    std::ignore = Transport::write(format_head(hint, {}) + hint.body);
    std::string unread(size_t{64} << 10U, '\0');  // closing with input left would reset the connection
    std::ignore = Transport::read(unread);
  }

  std::unique_ptr<SSL, void (*)(SSL*)> ssl_;
};

}  // namespace

Tls::Tls(std::string certificate_file, std::string key_file)
    : certificate_file_(std::move(certificate_file)), key_file_(std::move(key_file)) {
  reload();
}

void Tls::reload() {
  ERR_clear_error();
  const std::shared_ptr<SSL_CTX> owner(SSL_CTX_new(TLS_server_method()), SSL_CTX_free);
  SSL_CTX* context = owner.get();
  if (context == nullptr) throw_tls_error("cannot start TLS");
  SSL_CTX_set_min_proto_version(context, TLS1_2_VERSION);
  SSL_CTX_set_options(context, SSL_OP_NO_RENEGOTIATION | SSL_OP_IGNORE_UNEXPECTED_EOF);
  SSL_CTX_set_mode(context, SSL_MODE_ENABLE_PARTIAL_WRITE | SSL_MODE_RELEASE_BUFFERS);
  SSL_CTX_set_session_cache_mode(context, SSL_SESS_CACHE_OFF);  // tickets resume a session, and hold no memory here
  SSL_CTX_set_default_passwd_cb(context, [](char*, int, int, void*) { return -1; });  // never ask a terminal
  if (SSL_CTX_use_certificate_chain_file(context, certificate_file_.c_str()) != 1) {
    throw_tls_error("cannot use --ssl-cert-file " + certificate_file_, "it must hold a certificate chain as PEM");
  }
  if (SSL_CTX_use_PrivateKey_file(context, key_file_.c_str(), SSL_FILETYPE_PEM) != 1 ||
      SSL_CTX_check_private_key(context) != 1) {
    throw_tls_error("cannot use --ssl-key-file " + key_file_,
                    "it must hold the certificate's own key as PEM, without a passphrase");
  }
  const std::lock_guard lock(mutex_);
  context_ = owner;
}

std::unique_ptr<Transport> Tls::wrap(Descriptor socket) const {
  const std::lock_guard lock(mutex_);
  return std::make_unique<TlsTransport>(std::move(socket), context_.get());
}

}  // namespace outrider::server::http
