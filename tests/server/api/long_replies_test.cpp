// Replies that are too long to hold as text, and how requests that end early are counted.
#include <nlohmann/json.hpp>

#include "engine/context_shift.h"
#include "server/api/long_json.h"
#include "server/api/routes.h"
#include "server/monitor/request_totals.h"
#include "tests/catch.h"
#include "tests/server/api/scripted_engine.h"

namespace outrider::server::api {
namespace {

using engine::FinishReason;

struct LongServer {
  [[nodiscard]] std::unique_ptr<http::DeferredResponse> post(std::string_view path, const Json& body) const {
    const Route& route = *std::ranges::find(dialect_routes(), path, &Route::path);
    http::Reply reply = serve_route(route, service, {.method = "POST", .body = body.dump()}, [] {});
    return std::get<std::unique_ptr<http::DeferredResponse>>(std::move(reply));
  }

  [[nodiscard]] uint64_t num_ended(FinishReason reason) const {
    return service.recorder.totals().num_finished.at(static_cast<size_t>(reason));
  }

  mutable ScriptedEngine engine{""};
  Service service{engine, {}, {.embeddings = true, .defaults = {.shifts_context = true}}};
};

http::Response await_response(http::DeferredResponse& reply) {
  while (true) {
    if (std::optional<http::Response> response = reply.poll()) {
      CHECK(response->body.size() < kMaxWholeBodyBytes + kBodyPartBytes);
      return *response;
    }
  }
}

Json read_in_parts(http::DeferredResponse& reply, http::Response start) {
  REQUIRE(start.is_partial);
  for (bool has_ended = false; !has_ended;) {
    std::string part;
    has_ended = reply.poll_rest(part);
    REQUIRE(part.size() < 2 * kBodyPartBytes);
    start.body += part;
  }
  return Json::parse(start.body);
}

// Input i is ten tokens of id i.
Json many_inputs(int num_inputs) {
  Json body;
  for (int i = 0; i < num_inputs; ++i) body["content"].push_back(std::vector<int>(10, i));
  return body;
}

TEST_CASE("a document is the same wherever its parts end") {
  const JsonList squares{3, [](size_t index) { return Json{{"square", index * index}}; }};
  const auto document = [&squares](LongJson* body) {
    return Json{
        {"a\"", {1, "é", list_json(body, squares)}}, {"b", list_json(body, {})}, {"c", list_json(body, squares)}};
  };
  for (size_t max_bytes = 1; max_bytes < 120; ++max_bytes) {
    LongJson body;
    body.set_document(document(&body));
    std::string text;
    while (!body.write(text, text.size() + max_bytes)) continue;
    REQUIRE(text == document(nullptr).dump());
  }
}

TEST_CASE("a long reply with log-probabilities is written part by part") {
  const auto [path, fields, list] = GENERATE(table<const char*, const char*, const char*>(
      {{"/completion", R"({"prompt": "a", "n_probs": 1, "return_tokens": true})", "/completion_probabilities"},
       {"/v1/chat/completions", R"({"messages": [{"role": "user", "content": "a"}], "logprobs": true})",
        "/choices/0/logprobs/content"}}));
  const LongServer served;
  served.engine.script = std::string(20'000, 'x') + "y";
  served.engine.tokens_per_step = 1000;
  served.engine.ending = FinishReason::kLength;
  const auto reply = served.post(path, Json::parse(fields));
  const Json entries = read_in_parts(*reply, await_response(*reply)).at(Json::json_pointer(list));
  CHECK(entries.size() == 20'001);
  CHECK(entries.back()["token"] == "y");
}

TEST_CASE("the choices of a request share what one reply may shift") {
  const LongServer served;
  const auto max_tokens_of = [&served](int num_choices, int num_asked) {
    std::ignore = served.post("/completion", {{"prompt", "a"}, {"n", num_choices}, {"n_predict", num_asked}});
    return served.engine.last_request.max_new_tokens;
  };
  CHECK(max_tokens_of(1, -1) == -1);
  CHECK(max_tokens_of(4, 100'000) == 100'000);
  CHECK(max_tokens_of(4, -1) == 4096 + engine::kMaxShiftedReplyTokens / 4);
}

TEST_CASE("a large batch of embeddings is computed as it is read, and waits out a full queue") {
  const LongServer served;
  const auto reply = served.post("/embedding", many_inputs(120));
  http::Response start = await_response(*reply);
  CHECK(served.num_ended(FinishReason::kEndToken) < 100);

  served.engine.max_open = 0;
  for (int i = 0; i < 5; ++i) {
    std::string part;
    REQUIRE_FALSE(reply->poll_rest(part));
    start.body += part;
  }
  CHECK(served.engine.num_open == 0);
  served.engine.max_open = 100;
  const Json entries = read_in_parts(*reply, start);
  REQUIRE(entries.size() == 120);
  for (int i = 0; i < 120; ++i) {
    REQUIRE(entries[i]["embedding"] == Json(10, Json(ScriptedEngine::kWidth, i)));
  }
}

TEST_CASE("a failure after a reply has begun breaks it off") {
  const LongServer served;
  const auto reply = served.post("/embedding", many_inputs(120));
  const http::Response start = await_response(*reply);
  served.engine.ending = FinishReason::kError;
  CHECK_THROWS_WITH(read_in_parts(*reply, start), "device lost");
}

TEST_CASE("each choice, input and question is counted once, however its request ends") {
  const Json question = {{"type", "noul"}, {"instructions", "?"}};
  const auto [path, body] = GENERATE_REF(table<const char*, Json>(
      {{"/completion", {{"prompt", "a"}, {"n", 2}}},
       {"/embedding", many_inputs(2)},
       {"/v1/systemone", {{"state", "a"}, {"questions", {{"1", question}, {"2", question}}}}}}));
  const LongServer served;
  for (const FinishReason ending : {FinishReason::kEndToken, FinishReason::kError, FinishReason::kCancelled}) {
    served.engine.ending = ending;
    std::ignore = await_response(*served.post(path, body));
    CHECK(served.num_ended(ending) == 2);
  }
  std::ignore = served.post(path, body);
  CHECK(served.service.recorder.totals().num_abandoned == 2);
}

}  // namespace
}  // namespace outrider::server::api
