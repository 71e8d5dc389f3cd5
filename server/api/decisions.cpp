// TypeSafe's System One: typed questions about one state, answered from a chat model's probabilities.
#include <spdlog/spdlog.h>

#include <algorithm>
#include <cmath>
#include <nlohmann/json.hpp>

#include "server/api/adapters.h"
#include "server/api/questions.h"

namespace outrider::server::api {
namespace {

size_t likeliest(const std::vector<double>& probabilities) {
  return std::ranges::max_element(probabilities) - probabilities.begin();
}

Json probabilities_json(const Question& question, const std::vector<double>& probabilities) {
  Json by_name = Json::object();
  for (size_t i = 0; i < probabilities.size(); ++i) by_name[question.options[i].name] = probabilities[i];
  return by_name;
}

Json choice_answer(const Question& question, const std::vector<double>& probabilities) {
  const size_t best = likeliest(probabilities);
  const double uniform = 1.0 / static_cast<double>(probabilities.size());
  return {{"type", "choice"},
          {"choice", question.options[best].name},
          {"probabilities", probabilities_json(question, probabilities)},
          {"confidence", uniform < 1 ? std::max((probabilities[best] - uniform) / (1 - uniform), 0.0) : 1.0}};
}

// Confidence sets the mean distance from the likeliest level against that of uniform levels from their middle.
Json score_answer(const Question& question, const std::vector<double>& probabilities) {
  const auto count = static_cast<double>(probabilities.size());
  const auto best = static_cast<double>(likeliest(probabilities));
  double score = 0;
  double distance = 0;
  double uniform_distance = 0;
  Json legend = Json::object();
  for (size_t i = 0; i < probabilities.size(); ++i) {
    const auto level = static_cast<double>(i);
    score += probabilities[i] * level;
    distance += probabilities[i] * std::abs(level - best);
    uniform_distance += std::abs(level - (count - 1) / 2) / count;
    legend[question.options[i].name] = question.options[i].description;
  }
  return {{"type", "score"},
          {"score", score},
          {"legend", std::move(legend)},
          {"probabilities", probabilities_json(question, probabilities)},
          {"confidence", std::max(1 - distance / uniform_distance, 0.0)}};
}

Json answer_json(const Question& question, const std::vector<double>& probabilities) {
  if (question.type == Question::Type::kChoice) return choice_answer(question, probabilities);
  if (question.type == Question::Type::kScore) return score_answer(question, probabilities);
  return {{"type", "noul"}, {"noul", probabilities.front()}};
}

size_t count_input_tokens(const Ballots& ballots) {
  size_t num_tokens = 0;
  for (const Ballot& ballot : ballots.ballots) num_tokens += ballots.shared_tokens.size() + ballot.prompt_end.size();
  return num_tokens;
}

// Destroying it cancels what has not finished, and writes the request's line in the log.
class DecisionReply final : public http::DeferredResponse {
 public:
  DecisionReply(const Call& call, std::vector<Question> questions, Ballots ballots)
      : service_(call.service),
        path_(call.path),
        request_id_(call.request.id),
        questions_(std::move(questions)),
        num_input_tokens_(count_input_tokens(ballots)),
        tally_(service_.recorder, call.request.arrival),
        scorer_(service_, tally_, std::move(ballots), service_.adapters->scales_for(call.body), call.wake) {}

  ~DecisionReply() override {
    spdlog::info("request {} {} {}: {} questions, {} prompt tokens computed, {:.0f} ms in all", request_id_, path_,
                 tally_.outcome(), questions_.size(), scorer_.num_computed_tokens(),
                 tally_.seconds_since_arrival() * 1e3);
  }

  std::optional<http::Response> poll() override {
    try {
      if (!scorer_.advance()) return std::nullopt;
    } catch (const ApiError& error) {
      return word_error(path_, error);
    } catch (const engine::QueueFull& error) {
      tally_.note_failure();
      return word_full_queue(path_, error);
    }
    Json answers = Json::object();
    for (size_t i = 0; i < questions_.size(); ++i) {
      answers[questions_[i].id] = answer_json(questions_[i], scorer_.probabilities(i));
    }
    return json_response({{"model", service_.model_id},
                          {"answers", std::move(answers)},
                          {"usage", {{"input_tokens", num_input_tokens_}, {"output_tokens", 0}}},
                          {"timings", {{"prompt_n", scorer_.num_computed_tokens()}}}});
  }

 private:
  const Service& service_;
  std::string_view path_;
  std::string request_id_;
  std::vector<Question> questions_;
  size_t num_input_tokens_;
  Tally tally_;
  LabelScorer scorer_;
};

}  // namespace

http::Reply post_decisions(const Call& call) {
  for (const char* name : {"files", "images"}) {
    if (const Field field = call.body[name]; field && field.array_size() > 0) field.refuse_unsupported();
  }
  if (const Field field = call.body["stream"]; field.boolean_or(false)) field.refuse_unsupported();
  const std::string state = read_as_text(call.body["state"]);
  std::vector<Question> questions = read_questions(call.body["questions"]);
  Ballots ballots = write_ballots(call.service, state, questions);
  return std::make_unique<DecisionReply>(call, std::move(questions), std::move(ballots));
}

}  // namespace outrider::server::api
