#include "tests/server/hub/mock_hub.h"

#include <netinet/in.h>
#include <openssl/evp.h>
#include <sys/socket.h>
#include <unistd.h>

#include <array>
#include <cstdlib>
#include <stdexcept>
#include <utility>

namespace outrider::test {
namespace {

std::string digest(const std::string& bytes, const EVP_MD* algorithm) {
  std::array<unsigned char, EVP_MAX_MD_SIZE> result{};
  unsigned num_bytes = 0;
  EVP_Digest(bytes.data(), bytes.size(), result.data(), &num_bytes, algorithm, nullptr);
  std::string hex;
  for (unsigned i = 0; i < num_bytes; ++i)
    hex += {"0123456789abcdef"[result[i] / 16], "0123456789abcdef"[result[i] % 16]};
  return hex;
}

std::string between(const std::string& text, const std::string& before, char after) {
  const size_t at = text.find(before);
  if (at == std::string::npos) return {};
  const size_t start = at + before.size();
  return text.substr(start, text.find(after, start) - start);
}

std::string unescape(std::string text) {
  for (size_t at = text.find('%'); at != std::string::npos; at = text.find('%', at + 1)) {
    text.replace(at, 3, 1, static_cast<char>(std::stoi(text.substr(at + 1, 2), nullptr, 16)));
  }
  return text;
}

std::string tree_entry(const std::string& path, const std::string& bytes) {
  const std::string size = std::to_string(bytes.size());
  const std::string git_id = digest("blob " + size + '\0' + bytes, EVP_sha1());
  std::string entry = R"({"type": "file", "path": ")" + path + R"(", "oid": ")" + git_id + R"(", "size": )" + size;
  if (!path.ends_with(".json")) entry += R"(, "lfs": {"oid": ")" + sha256(bytes) + R"(", "size": )" + size + "}";
  return entry + "}";
}

}  // namespace

std::string sha256(const std::string& bytes) { return digest(bytes, EVP_sha256()); }

MockServer::MockServer(std::function<MockReply(const MockRequest&)> handler)
    : handler_(std::move(handler)), listener_(socket(AF_INET, SOCK_STREAM, 0)) {
  setenv("no_proxy", "127.0.0.1", 1);
  sockaddr_in address{.sin_family = AF_INET, .sin_addr = {htonl(INADDR_LOOPBACK)}};
  socklen_t address_bytes = sizeof address;
  auto* generic = reinterpret_cast<sockaddr*>(&address);
  if (bind(listener_, generic, address_bytes) != 0 || listen(listener_, 8) != 0 ||
      getsockname(listener_, generic, &address_bytes) != 0) {
    throw std::runtime_error("cannot listen on the loopback address");
  }
  url_ = "http://127.0.0.1:" + std::to_string(ntohs(address.sin_port));
  thread_ = std::thread([this] {
    for (int connection = 0; (connection = accept(listener_, nullptr, nullptr)) >= 0; close(connection))
      answer(connection);
  });
}

MockServer::~MockServer() {
  shutdown(listener_, SHUT_RDWR);
  thread_.join();
  close(listener_);
}

std::vector<MockRequest> MockServer::take_requests() {
  const std::lock_guard lock(mutex_);
  return std::exchange(requests_, {});
}

void MockServer::answer(int connection) {
  std::string head;
  for (char byte = 0; !head.ends_with("\r\n\r\n"); head += byte) {
    if (recv(connection, &byte, 1, 0) != 1) return;
  }
  const MockRequest request{between(head, "GET ", ' '), between(head, "Authorization: ", '\r'),
                            std::stoull("0" + between(head, "Range: bytes=", '-'))};
  const std::lock_guard lock(mutex_);
  requests_.push_back(request);
  const MockReply reply = handler_(request);
  const std::string message = "HTTP/1.1 " + std::to_string(reply.status) + " Mock\r\nConnection: close\r\n" +
                              "Content-Length: " + std::to_string(reply.body.size()) + "\r\n" + reply.headers + "\r\n" +
                              reply.body.substr(0, reply.sent_bytes);
  send(connection, message.data(), message.size(), MSG_NOSIGNAL);
}

MockReply MockHub::route(const MockRequest& request) const {
  const std::string resolve = "/owner/repo/resolve/" + commit;
  if (request.target.starts_with(resolve)) {
    const std::string path = request.target.substr(resolve.size());
    if (path.ends_with(".json")) return download({path, "", request.first_byte});
    return {302, "moved", "Location: " + file_server.url() + path + "\r\n"};
  }
  const std::string tree = "/api/models/owner/repo/tree/" + (lists_only_branches ? "main" : commit);
  MockReply reply{404};
  if (request.target == "/api/models/owner/renamed/revision/main") {
    reply = {307, "", "Location: /api/models/owner/repo/revision/main\r\n"};
  } else if (request.target == "/api/models/owner/repo/revision/main") {
    reply = {200, R"({"sha": ")" + commit + R"("})"};
  } else if (request.target.starts_with(tree + "?recursive=true")) {
    reply = list(std::stoul("0" + between(request.target, "cursor=", '&')));
  }
  edit_api_reply(reply);
  return reply;
}

// The link names the other server, as a mirror's names the hub behind it.
MockReply MockHub::list(size_t page) const {
  constexpr size_t kPageSize = 2;
  MockReply reply{200, R"([{"type": "directory", "path": "folder"})"};
  size_t index = 0;
  for (const auto& [path, bytes] : files) {
    if (index++ / kPageSize == page) reply.body += "," + tree_entry(path, bytes);
  }
  reply.body += "]";
  if (files.size() > (page + 1) * kPageSize) {
    reply.headers = "Link: <" + file_server.url() + "/tree?recursive=true&cursor=" + std::to_string(page + 1) +
                    ">; rel=\"next\"\r\n";
  }
  return reply;
}

MockReply MockHub::download(const MockRequest& request) const {
  const auto file = files.find(unescape(request.target.substr(1)));
  if (file == files.end()) return {404};
  MockReply reply{200, file->second};
  if (honours_ranges && request.first_byte > 0) reply = {206, file->second.substr(request.first_byte)};
  edit_download(reply);
  return reply;
}

}  // namespace outrider::test
