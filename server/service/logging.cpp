#include "server/service/logging.h"

#include <fcntl.h>
#include <spdlog/sinks/sink.h>
#include <spdlog/spdlog.h>
#include <sys/stat.h>
#include <syslog.h>

#include <array>
#include <iostream>
#include <mutex>
#include <system_error>

#include "server/http/descriptor.h"
#include "server/http/request_id.h"
#include "server/service/log_line.h"

namespace outrider::server {
namespace {

using config::LogFormat;

// By spdlog's levels, and by ours.
constexpr std::array kSyslogPriorities = {LOG_DEBUG, LOG_DEBUG, LOG_INFO, LOG_WARNING, LOG_ERR, LOG_CRIT};
constexpr std::array kSpdlogLevels = {spdlog::level::off, spdlog::level::err, spdlog::level::warn, spdlog::level::info,
                                      spdlog::level::debug};

// The variable alone is not enough: a shell that a service started has it too.
bool is_stderr_the_journal() {
  const char* stream = std::getenv("JOURNAL_STREAM");
  struct stat status {};
  return stream != nullptr && fstat(STDERR_FILENO, &status) == 0 &&
         fmt::format("{}:{}", status.st_dev, status.st_ino) == stream;
}

// A log that cannot be written is no reason to stop serving.
void write_line(int descriptor, std::string_view line) {
  while (!line.empty()) {
    const ssize_t num_bytes = write(descriptor, line.data(), line.size());
    if (num_bytes > 0) {
      line.remove_prefix(num_bytes);
    } else if (errno != EINTR) {
      return;
    }
  }
}

}  // namespace

class Log::Sink final : public spdlog::sinks::sink {
 public:
  Sink(LogFormat format, std::filesystem::path path) : format_(format), path_(std::move(path)) { open_file(); }

  void open_file() {
    if (path_.empty()) return;
    http::Descriptor file(open(path_.c_str(), O_WRONLY | O_CREAT | O_APPEND | O_CLOEXEC, 0640));
    if (!file) throw std::system_error(errno, std::generic_category(), "cannot write --log-file " + path_.string());
    const std::lock_guard lock(mutex_);
    file_ = std::move(file);
  }

  void log(const spdlog::details::log_msg& message) override {
    const auto level_name = spdlog::level::to_string_view(message.level);
    const LogEntry entry{.time = message.time,
                         .level = {level_name.data(), level_name.size()},
                         .priority = kSyslogPriorities.at(message.level),
                         .request_id = http::RequestScope::current_id(),
                         .message = {message.payload.data(), message.payload.size()}};
    const std::string line = format_log_line(entry, format_);
    const std::lock_guard lock(mutex_);
    write_line(STDERR_FILENO, line);
    // The journal's form has no time in it.
    if (file_)
      write_line(file_.get(), format_ == LogFormat::kJournal ? format_log_line(entry, LogFormat::kText) : line);
  }

  void flush() override {}
  void set_pattern(const std::string& /*pattern*/) override {}
  void set_formatter(std::unique_ptr<spdlog::formatter> /*formatter*/) override {}

 private:
  const LogFormat format_;
  const std::filesystem::path path_;
  std::mutex mutex_;
  http::Descriptor file_;
};

Log::Log(const config::LogSettings& settings) {
  LogFormat format = settings.format;
  if (format == LogFormat::kAuto) format = is_stderr_the_journal() ? LogFormat::kJournal : LogFormat::kText;
  is_plain_ = settings.level == config::LogLevel::kOff || (format == LogFormat::kText && settings.file.empty());
  sink_ = std::make_shared<Sink>(format, settings.file);
  spdlog::set_default_logger(std::make_shared<spdlog::logger>("server", sink_));
  spdlog::set_level(kSpdlogLevels.at(static_cast<size_t>(settings.level)));
}

void Log::reopen_file() { sink_->open_file(); }

CerrToLog::CerrToLog() : original_(std::cerr.rdbuf(this)) {}

CerrToLog::~CerrToLog() { std::cerr.rdbuf(original_); }

CerrToLog::int_type CerrToLog::overflow(int_type character) {
  if (character == '\n' || character == '\r') {
    if (!line_.empty()) spdlog::info("{}", std::exchange(line_, {}));
  } else if (character != traits_type::eof()) {
    line_ += traits_type::to_char_type(character);
  }
  return traits_type::not_eof(character);
}

}  // namespace outrider::server
