#include "server/api/questions.h"

#include <algorithm>
#include <utility>

#include "server/api/conversation.h"
#include "server/api/prompts.h"

namespace outrider::server::api {
namespace {

constexpr size_t kMaxQuestions = 256;
constexpr size_t kMaxOptions = 256;
constexpr size_t kMaxOptionsOfAllQuestions = 4096;  // each may cost a request
constexpr size_t kMinLevels = 2;
constexpr size_t kMaxLevels = 10;
constexpr size_t kMaxStateBytesOfAllQuestions = size_t{32} << 20U;  // each prompt is tokenized whole
constexpr size_t kNumLetters = 26;
constexpr size_t kLabelContextBytes = 64;
constexpr const char* kQuestionOpening = "\n\nQuestion:";

std::string read_description(const Field& field) { return field ? read_as_text(field) : ""; }

std::vector<Question::Option> read_choices(const Field& criteria) {
  if (criteria.object().empty() || criteria.object().size() > kMaxOptions) {
    criteria.refuse("must have 1 to " + std::to_string(kMaxOptions) + " options");
  }
  std::vector<Question::Option> options;
  for (const auto& [name, description] : criteria.object().get_ref<const Json::object_t&>()) {
    options.push_back({name, read_description(Field(description))});
  }
  return options;
}

std::vector<Question::Option> read_levels(const Field& criteria) {
  if (criteria.array_size() < kMinLevels || criteria.array_size() > kMaxLevels) {
    criteria.refuse("must have " + std::to_string(kMinLevels) + " to " + std::to_string(kMaxLevels) + " levels");
  }
  std::vector<Question::Option> options;
  for (const Field& level : criteria) options.push_back({std::to_string(options.size()), read_as_text(level)});
  return options;
}

Question read_question(const std::string& id, const Field& field) {
  std::ignore = field.object();
  const Field type = field["type"];
  const Field criteria = field["criteria"];
  const auto instructions = [&field] { return read_as_text(field["instructions"]); };
  if (type.string() == "choice") return {id, Question::Type::kChoice, instructions(), read_choices(criteria)};
  if (type.string() == "score") return {id, Question::Type::kScore, instructions(), read_levels(criteria)};
  if (type.string() != "noul") type.refuse("must be noul, choice or score, and not " + quote(type.string()));
  return {id,
          Question::Type::kYesOrNo,
          instructions(),
          {{"true", read_description(criteria["true"])}, {"false", read_description(criteria["false"])}}};
}

// Numbers have one width, so that none begins with another.
std::vector<std::string> spell_labels(const Question& question) {
  if (question.type == Question::Type::kYesOrNo) return {"Yes", "No"};
  const size_t count = question.options.size();
  std::vector<std::string> labels;
  for (size_t i = 0; i < count; ++i) {
    const std::string number = std::to_string(i + 1);
    labels.push_back(count <= kNumLetters ? std::string(1, static_cast<char>('A' + i))
                                          : std::string(std::to_string(count).size() - number.size(), '0') + number);
  }
  return labels;
}

std::string word_question(const Question& question, const std::vector<std::string>& labels) {
  std::string text = " " + question.instructions + "\n";
  for (size_t i = 0; i < labels.size(); ++i) {
    const auto& [name, description] = question.options[i];
    if (question.type == Question::Type::kChoice) {
      text += labels[i] + ". " + name + (description.empty() ? "" : ": " + description) + "\n";
    } else if (question.type == Question::Type::kScore) {
      text += labels[i] + ". " + description + "\n";
    } else if (!description.empty()) {
      text += labels[i] + ": " + description + "\n";
    }
  }
  if (question.type == Question::Type::kYesOrNo) return text + "Answer with Yes or No, and nothing else.";
  return text + "Answer with the " + (labels.size() <= kNumLetters ? "letter" : "number") +
         " of the best option, and nothing else.";
}

// Templates write a reply that is continued with its reasoning closed and its answer opened. Some add an empty thought
// only to a new reply, and that is then what the model expects.
ChatPrompt write_question_prompt(const Service& service, const std::string& text) {
  check_text_may_fit(service, text.size());
  ChatRequest chat{.messages = {{.role = "user", .content = text}}, .reasoning = false};
  PreparedChat fresh = prepare_chat(service, chat);
  chat.messages.push_back({.role = "assistant"});
  chat.continues_last_message = true;
  ChatPrompt continued = prepare_chat(service, chat).prompt;
  const bool may_reason = fresh.rules.reasoning_budget.has_value();
  return std::move(!may_reason && fresh.prompt.text.starts_with(continued.text) ? fresh.prompt : continued);
}

size_t count_equal_tokens(const std::vector<TokenId>& first, const std::vector<TokenId>& second) {
  return std::ranges::mismatch(first, second).in1 - first.begin();
}

// Labels are tokenized behind the template's last words. They take over any token of those that they merge with.
Ballot write_ballot(const Service& service, const std::string& state, const Question& question) {
  const std::vector<std::string> spellings = spell_labels(question);
  const ChatPrompt prompt =
      write_question_prompt(service, state + kQuestionOpening + word_question(question, spellings));
  const size_t num_own_bytes = prompt.text.size() - (prompt.input_ranges.empty() ? 0 : prompt.input_ranges.back().end);
  const std::string last_words = prompt.text.substr(prompt.text.size() - std::min(num_own_bytes, kLabelContextBytes));
  const std::vector<TokenId> last_tokens = service.tokenizer.encode(last_words);

  Ballot ballot{encode_prompt(service.tokenizer, prompt)};
  size_t num_unmerged = last_tokens.size();
  for (const std::string& spelling : spellings) {
    const Label& label = ballot.labels.emplace_back(service.tokenizer.encode(last_words + spelling));
    num_unmerged = std::min(num_unmerged, count_equal_tokens(last_tokens, label));
  }
  std::vector<TokenId>& tokens = ballot.prompt_end;
  tokens.resize(tokens.size() - std::min(tokens.size(), last_tokens.size() - num_unmerged));
  for (Label& label : ballot.labels) {
    label.erase(label.begin(), label.begin() + static_cast<ptrdiff_t>(num_unmerged));
    if (std::cmp_greater(tokens.size() + label.size(), service.model.context_tokens)) {
      throw ApiError::prompt_too_long(tokens.size() + label.size() - 1, service.model.context_tokens);
    }
  }
  return ballot;
}

}  // namespace

std::string read_as_text(const Field& field) { return field.is_string() ? field.string() : to_text(field.json()); }

std::vector<Question> read_questions(const Field& field) {
  if (field.object().empty() || field.object().size() > kMaxQuestions) {
    field.refuse("must have 1 to " + std::to_string(kMaxQuestions) + " questions");
  }
  std::vector<Question> questions;
  size_t num_options = 0;
  for (const auto& member : field.object().get_ref<const Json::object_t&>()) {
    num_options += questions.emplace_back(read_question(member.first, field[member.first])).options.size();
    if (num_options > kMaxOptionsOfAllQuestions) {
      field.refuse("must have at most " + std::to_string(kMaxOptionsOfAllQuestions) + " options in all");
    }
  }
  return questions;
}

// What is shared comes from a prompt without a question, so a later request about this state finds it in the cache.
Ballots write_ballots(const Service& service, const std::string& state, const std::vector<Question>& questions) {
  if (state.size() * questions.size() > kMaxStateBytesOfAllQuestions) {
    throw ApiError::bad_field("state", "times the number of questions must be at most 32 MiB");
  }
  Ballots result{encode_prompt(service.tokenizer, write_question_prompt(service, state + kQuestionOpening))};
  std::vector<TokenId>& shared = result.shared_tokens;
  for (const Question& question : questions) {
    Ballot ballot = write_ballot(service, state, question);
    const auto num_shared = static_cast<ptrdiff_t>(count_equal_tokens(shared, ballot.prompt_end));
    for (Ballot& earlier : result.ballots) {
      earlier.prompt_end.insert(earlier.prompt_end.begin(), shared.begin() + num_shared, shared.end());
    }
    shared.resize(num_shared);
    ballot.prompt_end = std::vector(ballot.prompt_end.begin() + num_shared, ballot.prompt_end.end());
    result.ballots.push_back(std::move(ballot));
  }
  return result;
}

}  // namespace outrider::server::api
