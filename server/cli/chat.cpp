// outrider chat
#include <cstdlib>

#include "config/server_flags.h"
#include "config/words.h"
#include "server/cli/chat_history.h"
#include "server/cli/chat_terminal.h"
#include "server/cli/commands.h"
#include "server/cli/model_source.h"
#include "server/service/api_keys.h"
#include "server/service/logging.h"

namespace outrider::cli {
namespace {

constexpr const char* kChatHelp =
    "/clear forgets the conversation, and /exit or Ctrl-D leaves. Ctrl-C stops a reply. End a line with \\ to go on.";

struct ChatOptions {
  config::EngineSettings engine;
  config::ServerSettings server;
  std::string url;
  std::string system_prompt;
  std::string first_message;
  bool is_single_turn = false;
};

void add_chat_command_flags(config::FlagSet& flags, ChatOptions& options) {
  using Value = const config::FlagValue&;
  const auto from_file = [&flags](std::string& text) {
    return [&flags, &text](Value file) { text = config::trim(flags.read_text(file)); };
  };
  flags.add({.names = "--url",
             .value_name = "URL",
             .help = "Talk to this running server, with --api-key if it needs one, and load no model",
             .store = [&](Value value) { options.url = config::trim(value.text()); },
             .rival = "--model"});
  flags.add_text("-sys --system-prompt", "TEXT", "The system prompt", options.system_prompt);
  flags.add({"-sysf --system-prompt-file", "FILE", "", "The same, from a file", from_file(options.system_prompt)});
  flags.add_text("-p --prompt", "TEXT", "The first message", options.first_message);
  flags.add({"-f --file", "FILE", "", "The same, from a file", from_file(options.first_message)});
  flags.add_switch("-st --single-turn", "Leave after the first reply", options.is_single_turn);
  // A chat is one sequence, and the notes of loading would bury its start.
  options.engine.max_sequences = 1;
  options.server.log.level = config::LogLevel::kWarning;
  config::add_serve_flags(flags, options.engine, options.server);
  flags.on_finish([&options] {
    if (options.url.empty() != (options.engine.model_path.empty() && options.engine.hub_model.empty())) return;
    throw config::UsageError("name either a model, with -m PATH or -hf OWNER/REPO, or a server, with --url URL");
  });
}

// Of those that a server with the same settings would accept. Empty if there is none.
std::string first_key(const config::FlagSet& flags, const config::ServerSettings& settings) {
  if (!settings.api_keys.empty()) return settings.api_keys.front();
  if (settings.api_key_files.empty()) return "";
  const config::FlagValue file("--api-key-file", settings.api_key_files.front());
  const std::string text = flags.read_text(file);
  try {
    return server::parse_key_file(text).front();
  } catch (const std::runtime_error& error) {
    file.refuse(std::string("cannot be used: ") + error.what());
  }
}

// Returns whether it was answered, or stopped by the user.
bool take_turn(const std::string& message, ChatHistory& history, ChatTerminal& terminal) {
  const InterruptWatch watch;
  try {
    const std::string finish_reason =
        history.ask(message, {.on_reasoning = [&](std::string_view piece) { terminal.show_reasoning(piece); },
                              .on_answer = [&](std::string_view piece) { terminal.show_answer(piece); },
                              .is_stopped = InterruptWatch::has_come});
    terminal.end_reply();
    if (finish_reason.empty()) terminal.show_note("[stopped]");
    if (finish_reason == "length") terminal.show_note("[cut off by -n, or by the end of the context]");
    return true;
  } catch (const std::runtime_error& error) {
    terminal.show_note(std::string("error: ") + error.what());
    return false;
  }
}

// The next line that is for the model. Nothing when the user leaves.
std::optional<std::string> next_message(ChatHistory& history, ChatTerminal& terminal) {
  while (std::optional<std::string> message = terminal.read_message()) {
    const std::string word = config::lower_case(config::trim(*message));
    if (word == "/exit" || word == "/quit") break;
    if (word == "/clear") {
      history.clear();
      terminal.show_note("[cleared]");
    } else if (word == "/help") {
      terminal.show_note(kChatHelp);
    } else if (!word.empty()) {
      return message;
    }
  }
  return std::nullopt;
}

int converse(const ChatOptions& options, ChatLink& link) {
  ChatHistory history(link, options.server, options.system_prompt);
  ChatTerminal terminal;
  if (terminal.is_interactive() && !options.is_single_turn) terminal.show_note(kChatHelp);
  std::optional<std::string> message = options.first_message;
  if (message->empty()) message = next_message(history, terminal);
  for (; message; message = next_message(history, terminal)) {
    const bool has_succeeded = take_turn(*message, history, terminal);
    // A script's later lines count on this one's answer, while a person can try again.
    const bool is_broken_off = !terminal.is_interactive() && (!has_succeeded || InterruptWatch::has_come());
    if (is_broken_off) return EXIT_FAILURE;
    if (options.is_single_turn) return has_succeeded ? EXIT_SUCCESS : EXIT_FAILURE;
  }
  return EXIT_SUCCESS;
}

}  // namespace

int run_chat(const std::vector<std::string>& arguments) {
  ChatOptions options;
  config::FlagSet flags("outrider chat", "Chat in the terminal, with a model file or a running server.");
  add_chat_command_flags(flags, options);
  if (const std::optional<int> status = config::parse_flags(flags, arguments)) return *status;
  const server::Log log(options.server.log);
  if (!options.url.empty()) return converse(options, *link_to_server(options.url, first_key(flags, options.server)));
  resolve_model_path(options.engine);
  return converse(options, *link_to_model(options.engine, options.server));
}

}  // namespace outrider::cli
