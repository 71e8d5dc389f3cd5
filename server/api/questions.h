// The questions of /v1/systemone, and the prompts that put them to a chat model.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "server/api/label_scorer.h"

namespace outrider::server::api {

struct Question {
  enum class Type : uint8_t { kYesOrNo, kChoice, kScore };
  struct Option {
    std::string name;  // "true" and then "false"; a choice's own; or a level's index
    std::string description;
  };

  std::string id;
  Type type = Type::kYesOrNo;
  std::string instructions;
  std::vector<Option> options;
};

// A string as it is, and other JSON as its text.
[[nodiscard]] std::string read_as_text(const Field& field);
[[nodiscard]] std::vector<Question> read_questions(const Field& field);

// One for each question, with a label for each option. No question's prompt depends on another question.
[[nodiscard]] Ballots write_ballots(const Service& service, const std::string& state,
                                    const std::vector<Question>& questions);

}  // namespace outrider::server::api
