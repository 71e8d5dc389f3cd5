// The one request type that every dialect turns into, and its way through the engine.
#pragma once

#include <memory>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "engine/request.h"
#include "server/api/routes.h"

namespace outrider::server::api {

inline constexpr int kMaxChoicesPerPrompt = 128;
inline constexpr size_t kMaxChoices = 256;

struct CompletionRequest {
  std::vector<std::vector<TokenId>> prompts;
  int choices_per_prompt = 1;
  engine::Request options;  // for every choice; its prompt is empty
  bool stream = false;
};

// One generated text, so far. Those of a prompt are adjacent, and the prompts in order.
struct Choice {
  size_t index = 0;
  size_t prompt_index = 0;
  int num_tokens = 0;
  std::string text;
  std::vector<engine::TokenEvent> tokens;  // not kept for a stream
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

  [[nodiscard]] virtual Json whole(const Completion& completion) = 0;

  virtual void open_stream(const Completion& /*completion*/, std::string& /*events*/) {}
  // `tokens` has one token, or none for text that was held back until the end. The choice does not hold `text` yet.
  virtual void add_text(const Completion& completion, const Choice& choice, const std::string& text,
                        std::span<const engine::TokenEvent> tokens, std::string& events) = 0;
  virtual void finish_choice(const Completion& completion, const Choice& choice, std::string& events) = 0;
  virtual void close_stream(const Completion& /*completion*/, std::string& /*events*/) {}
};

// Submits every choice, or throws and leaves none.
[[nodiscard]] http::Reply start_completion(const Call& call, CompletionRequest request,
                                           std::unique_ptr<ReplyFormat> format);

}  // namespace outrider::server::api
