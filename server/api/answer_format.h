// Structured output: the fields that ask for it, and the constraint that enforces it.
#pragma once

#include <memory>
#include <optional>
#include <string>

#include "engine/grammar/compiler.h"
#include "server/api/field.h"
#include "server/api/service.h"

namespace outrider::server::api {

struct AnswerFormat {
  std::optional<engine::Pattern> pattern;
  std::string field;  // that asked for it
};

// From `grammar`, `json_schema`, or the dialect's own `format`, which is like OpenAI's `response_format`.
[[nodiscard]] AnswerFormat read_answer_format(const Field& body, const Field& format);

// A failure is blamed on `field`, unless that is empty.
[[nodiscard]] std::shared_ptr<const engine::ConstraintSource> compile_rules(const Service& service,
                                                                            const engine::ReplyRules& rules,
                                                                            const std::string& field);

}  // namespace outrider::server::api
