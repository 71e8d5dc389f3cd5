// The one request type that every dialect turns into, and its way through the engine.
#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "engine/request.h"
#include "server/api/line_cutter.h"
#include "server/api/long_json.h"
#include "server/api/routes.h"
#include "server/api/token_list.h"
#include "server/chat/reply_parser.h"

namespace outrider::server::api {

inline constexpr int kMaxChoicesPerPrompt = 128;
inline constexpr size_t kMaxChoices = 256;

struct CompletionRequest {
  std::vector<std::vector<TokenId>> prompts;
  int choices_per_prompt = 1;
  engine::Request options;  // for every choice; its prompt is empty
  bool stream = false;
  std::function<std::unique_ptr<ReplyParser>()> make_parser;  // without it, a reply is the engine's text
  LineLimits line_limits;                                     // on that text
};

// A stretch of reasoning, a stretch of the answer, or one call.
struct Part {
  enum class Kind : uint8_t { kReasoning, kText, kCall };

  Kind kind = Kind::kText;
  std::string id;    // random, for a dialect to put its prefix before
  std::string name;  // of the function
  std::string text;  // for a call, its arguments
};

// One generated reply, so far. Those of a prompt are adjacent, and the prompts in order.
struct Choice {
  [[nodiscard]] std::string joined(Part::Kind kind) const;
  // A limit on tokens ended it, so its last part may be unfinished.
  [[nodiscard]] bool is_cut_short() const;

  size_t index = 0;
  size_t prompt_index = 0;
  int num_tokens = 0;
  int num_reasoning_tokens = 0;  // known at the finish
  int num_calls = 0;
  std::vector<Part> parts;
  TokenList prompt_tokens;  // as in engine::Output
  TokenList tokens;         // a stream has only the one that it is sending
  std::optional<engine::Finish> finish;
};

struct Completion {
  CompletionRequest request;
  std::vector<Choice> choices;
};

// How a dialect words its reply. An object serves one request, through either whole() or the other methods.
class ReplyFormat {
 public:
  virtual ~ReplyFormat() = default;

  // Lists with an entry for each token are put off in `body`.
  [[nodiscard]] virtual Json whole(const Completion& completion, LongJson& body) = 0;

  virtual void open_stream(const Completion& /*completion*/, std::string& /*events*/) {}
  // These three speak of the choice's last part. It opens without text, and holds `text` when that is added.
  virtual void open_part(const Choice& /*choice*/, std::string& /*events*/) {}
  virtual void add_text(const Choice& choice, const std::string& text, std::string& events) = 0;
  virtual void close_part(const Choice& /*choice*/, std::string& /*events*/) {}
  // Follows whatever one token brought. The choice has that token, or none for what was held back until the end.
  virtual void end_token(const Completion& /*completion*/, const Choice& /*choice*/, std::string& /*events*/) {}
  virtual void finish_choice(const Completion& completion, const Choice& choice, std::string& events) = 0;
  virtual void close_stream(const Completion& /*completion*/, std::string& /*events*/) {}
  // Ends the stream instead.
  virtual void fail_stream(const ApiError& error, std::string& events) {
    http::append_event(events, error.response().body);
  }
};

// Submits every choice, or throws and leaves none.
[[nodiscard]] http::Reply start_completion(const Call& call, CompletionRequest request,
                                           std::unique_ptr<ReplyFormat> format);

}  // namespace outrider::server::api
