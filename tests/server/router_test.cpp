// The routes over an engine whose device fails, and over chat templates that the tiny models do not have.
#include "server/service/router.h"

#include <algorithm>
#include <utility>

#include "server/api/service.h"
#include "tests/catch.h"

namespace outrider::server::api {
namespace {

// Each token is its own byte.
engine::Metadata byte_vocabulary() {
  constexpr std::string_view kHexDigits = "0123456789ABCDEF";
  std::vector<std::string> tokens;
  for (const char high : kHexDigits) {
    for (const char low : kHexDigits) tokens.push_back({'<', '0', 'x', high, low, '>'});
  }
  engine::Metadata metadata;
  metadata.set("tokenizer.ggml.model", std::string("llama"));
  metadata.set("tokenizer.ggml.tokens", tokens);
  metadata.set("tokenizer.ggml.token_type", std::vector<int64_t>(tokens.size(), 6));
  metadata.set("tokenizer.ggml.scores", std::vector<float>(tokens.size()));
  metadata.set("tokenizer.ggml.add_bos_token", false);
  metadata.set("tokenizer.ggml.add_space_prefix", false);
  return metadata;
}

// Gives as many tokens as were allowed, or one, and then fails.
class FailingGeneration final : public engine::Generation {
 public:
  explicit FailingGeneration(const engine::Request& request)
      : tokens_(std::max(1, request.max_new_tokens),
                {.token = 'a',
                 .text = "a",
                 .top_logprobs = std::vector<kernels::TokenLogprob>(std::max(0, request.num_top_logprobs))}) {}

  engine::Output take() override {
    return {.tokens = std::move(tokens_),
            .finish = {{.reason = engine::FinishReason::kError, .detail = "device lost"}}};
  }
  void stop() override {}

 private:
  std::vector<engine::TokenEvent> tokens_;
};

class FailingEngine final : public engine::Engine {
 public:
  FailingEngine(std::string chat_template, std::string tool_chat_template)
      : model_{.chat_template = std::move(chat_template),
               .tool_chat_template = std::move(tool_chat_template),
               .vocab_size = 256,
               .context_tokens = 1000} {}

  const engine::ModelInfo& model() const override { return model_; }
  const engine::Tokenizer& tokenizer() const override { return tokenizer_; }
  engine::EngineStats stats() const override { return {}; }
  std::unique_ptr<engine::Generation> submit(engine::Request request, std::function<void()> /*wake*/) override {
    last_prompt = tokenizer_.decode(request.prompt);
    return std::make_unique<FailingGeneration>(request);
  }

  std::string last_prompt;

 private:
  engine::ModelInfo model_;
  engine::Tokenizer tokenizer_{byte_vocabulary()};
};

struct Served {
  explicit Served(const std::string& chat_template = {}, const std::string& tool_chat_template = {})
      : engine(chat_template, tool_chat_template) {
    router.start_serving(service);
  }

  [[nodiscard]] http::Reply post(const std::string& path, const std::string& body) const {
    return router.handle({.method = "POST", .path = path, .body = body}, [] {});
  }

  [[nodiscard]] http::Reply chat(const std::string& more_fields) const {
    return post("/v1/chat/completions", R"({"messages": [{"role": "user", "content": "hi"}])" + more_fields + "}");
  }

  std::string prompt_of(const std::string& more_fields) {
    REQUIRE_FALSE(std::holds_alternative<http::Response>(chat(more_fields)));
    return engine.last_prompt;
  }

  FailingEngine engine;
  Service service{engine, {}, {}};
  Router router{{}};
};

TEST_CASE("a device failure is a 500, or the last event of a stream") {
  const Served served;
  const auto response = std::get<std::unique_ptr<http::DeferredResponse>>(served.chat(""))->poll().value();
  CHECK(response.status == 500);
  CHECK_THAT(response.body, ContainsSubstring("device lost"));

  std::string events;
  CHECK(std::get<std::unique_ptr<http::EventStream>>(served.chat(R"(, "stream": true)"))->poll(events));
  CHECK_THAT(events, ContainsSubstring(R"("content":"a")"));
  CHECK(events.ends_with("data: " + response.body + "\n\n"));
}

TEST_CASE("a whole reply holds at most a million log-probabilities") {
  const Served served;
  const auto reply_of = [&](int num_tokens) {
    auto reply = served.chat(R"(, "logprobs": true, "top_logprobs": 99, "max_tokens": )" + std::to_string(num_tokens));
    return std::get<std::unique_ptr<http::DeferredResponse>>(reply)->poll().value();
  };
  CHECK_THAT(reply_of(10'000).body, ContainsSubstring("device lost"));  // so all its tokens were taken
  const http::Response refusal = reply_of(10'001);
  CHECK(refusal.status == 400);
  CHECK_THAT(refusal.body, ContainsSubstring("'stream' must be true"));
}

TEST_CASE("a template that raises gives a 400, and one that cannot be read turns only chat off") {
  const auto raised = std::get<http::Response>(Served("{{ raise_exception('no system message') }}").chat(""));
  CHECK(raised.status == 400);
  CHECK_THAT(raised.body, ContainsSubstring("no system message"));

  const Served broken("{% if %}");
  CHECK(std::get<http::Response>(broken.chat("")).status == 501);
  CHECK_FALSE(std::holds_alternative<http::Response>(broken.post("/completion", R"({"prompt": "a"})")));
}

TEST_CASE("tools and variables reach the template") {
  Served served("{{ tools | tojson if tools else '-' }} {{ enable_thinking }} {{ reasoning_effort }}");
  const std::string tools = R"([{"type": "function", "function": {"name": "f", "description": "d"}}])";
  CHECK(served.prompt_of(R"(, "tools": )" + tools) == tools + "  ");
  CHECK(served.prompt_of(R"(, "tool_choice": "none", "tools": )" + tools) == "-  ");
  CHECK(served.prompt_of(R"(, "reasoning_effort": "none")") == "- False ");
  CHECK(served.prompt_of(R"(, "reasoning_effort": "low", "chat_template_kwargs": {"enable_thinking": true})") ==
        "- True low");
}

TEST_CASE("a model's tool_use template serves the conversations that offer tools") {
  const std::string tools = R"(, "tools": [{"type": "function", "function": {"name": "f"}}])";
  Served served("plain", "with {{ tools[0].function.name }}");
  CHECK(served.prompt_of(tools) == "with f");
  CHECK(served.prompt_of("") == "plain");
  CHECK(served.prompt_of(R"(, "tools": [])") == "plain");
  CHECK(served.prompt_of(R"(, "tool_choice": "none")" + tools) == "plain");

  Served broken("plain", "{% if %}");
  CHECK(broken.prompt_of("") == "plain");
  CHECK(std::get<http::Response>(broken.chat(tools)).status == 501);
}

TEST_CASE("replayed arguments reach the template as an object, if they are one") {
  Served served("{% for call in messages[0].tool_calls %}{{ call.function.arguments is mapping }} {% endfor %}");
  std::ignore = served.post("/v1/chat/completions", R"({"messages": [{"role": "assistant", "tool_calls": [
      {"function": {"name": "f", "arguments": "{\"a\": 1}"}}, {"function": {"name": "f", "arguments": "{\"a\""}}]}]})");
  CHECK(served.engine.last_prompt == "True False ");
}

}  // namespace
}  // namespace outrider::server::api
