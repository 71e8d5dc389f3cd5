// Where the server's log goes.
#pragma once

#include <memory>
#include <streambuf>
#include <string>

#include "config/server_settings.h"

namespace outrider::server {

// Replaces spdlog's default logger, for good. Make it before any other thread.
class Log {
 public:
  // Throws std::runtime_error, fit to show, if the file cannot be opened.
  explicit Log(const config::LogSettings& settings);

  // For log rotation. If it throws, the old file stays in use.
  void reopen_file();
  // Whether the standard error is all of the log and is read by a person, so that other text may stand in it.
  [[nodiscard]] bool is_plain() const { return is_plain_; }

 private:
  class Sink;
  std::shared_ptr<Sink> sink_;
  bool is_plain_;
};

// While it lives, each line that is written to std::cerr is logged instead.
class CerrToLog final : private std::streambuf {
 public:
  CerrToLog();
  CerrToLog(const CerrToLog&) = delete;
  CerrToLog& operator=(const CerrToLog&) = delete;
  ~CerrToLog() override;

 private:
  int_type overflow(int_type character) override;

  std::streambuf* original_;
  std::string line_;
};

}  // namespace outrider::server
