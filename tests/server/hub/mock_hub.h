// A Hugging Face hub on the loopback address, with one repository, owner/repo.
#pragma once

#include <cstdint>
#include <functional>
#include <map>
#include <mutex>
#include <string>
#include <thread>
#include <vector>

namespace outrider::test {

struct MockRequest {
  std::string target;
  std::string authorization;
  uint64_t first_byte = 0;
};

struct MockReply {
  int status = 200;
  std::string body;
  std::string headers;           // each ends in CRLF
  size_t sent_bytes = SIZE_MAX;  // the connection closes after this much of the body
};

// Answers one request at a time, on a thread of its own.
class MockServer {
 public:
  explicit MockServer(std::function<MockReply(const MockRequest&)> handler);
  MockServer(const MockServer&) = delete;
  MockServer& operator=(const MockServer&) = delete;
  ~MockServer();

  [[nodiscard]] const std::string& url() const { return url_; }
  // Those since the last call.
  std::vector<MockRequest> take_requests();

 private:
  void answer(int connection);

  std::function<MockReply(const MockRequest&)> handler_;
  int listener_;
  std::string url_;
  std::mutex mutex_;
  std::vector<MockRequest> requests_;
  std::thread thread_;
};

// Like the real one, it lists in pages, serves JSON files itself and redirects to a second server for the others.
// Change its fields only between fetches.
class MockHub {
 public:
  std::map<std::string, std::string> files;
  std::string commit = std::string(40, 'a');
  // May change a reply of the hub or of the file server before it is sent.
  std::function<void(MockReply&)> edit_api_reply = [](MockReply&) {};
  std::function<void(MockReply&)> edit_download = [](MockReply&) {};
  bool honours_ranges = true;
  bool lists_only_branches = false;

  MockServer file_server{[this](const MockRequest& request) { return download(request); }};
  MockServer server{[this](const MockRequest& request) { return route(request); }};

 private:
  [[nodiscard]] MockReply route(const MockRequest& request) const;
  [[nodiscard]] MockReply list(size_t page) const;
  [[nodiscard]] MockReply download(const MockRequest& request) const;
};

std::string sha256(const std::string& bytes);

}  // namespace outrider::test
