#include "server/chat/reply_rules.h"

#include <algorithm>

namespace outrider::server::chat {
namespace {

using engine::Pattern;

Pattern literal(std::string_view text) { return Pattern::literal(std::string(text)); }
Pattern maybe(Pattern part) { return Pattern::repeat(std::move(part), 0, 1); }

template <typename... Parts>
std::vector<Pattern> list_of(Parts... parts) {
  std::vector<Pattern> list;
  (list.push_back(std::move(parts)), ...);
  return list;
}
template <typename... Parts>
Pattern in_turn(Parts... parts) {
  return Pattern::sequence(list_of(std::move(parts)...));
}
template <typename... Parts>
Pattern either(Parts... parts) {
  return Pattern::choice(list_of(std::move(parts)...));
}

std::vector<std::string> call_triggers(const ReplyPlan& plan) {
  std::vector<std::string> triggers;
  if (plan.syntax.family->trigger.empty()) return triggers;
  for (const Tool& tool : plan.tools) triggers.push_back(spell(plan.syntax.family->trigger, tool.name));
  triggers.erase(std::unique(triggers.begin(), triggers.end()), triggers.end());
  return triggers;
}

class PatternWriter {
 public:
  PatternWriter(const ReplyPlan& plan, const std::optional<Pattern>& answer_format)
      : plan_(plan), family_(*plan.syntax.family), tags_(plan.syntax.reasoning), format_(answer_format) {}

  [[nodiscard]] Pattern reply() const {
    if (family_.layout == Layout::kChannels) return channels();
    if (plan_.calling == Calling::kForced) return in_turn(reasoning(/*may_stay_open=*/true), lead_to_call(), calls());
    if (!plan_.may_call()) return answer_alone();
    if (family_.layout == Layout::kTagged && !format_) return text_and_calls();
    return either(answer_alone(), in_turn(reasoning(/*may_stay_open=*/true), lead_to_call(), calls()));
  }

 private:
  [[nodiscard]] Pattern text() const { return Pattern::free_text(call_triggers(plan_)); }
  [[nodiscard]] Pattern arguments(const Tool& tool) const {
    return Pattern::value(tool.schema, family_.notation, tool.is_strict);
  }
  [[nodiscard]] bool is_before_answer() const { return plan_.start != Place::kAnswer; }

  [[nodiscard]] Pattern call() const {
    std::vector<Pattern> options;
    for (const Tool& tool : plan_.tools) {
      options.push_back(
          in_turn(literal(spell(family_.call_opening, tool.name)), arguments(tool), literal(family_.call_closing)));
      if (tool.name == kPythonTool && family_.layout == Layout::kTagged && has_python_tag()) {
        options.push_back(in_turn(literal(kPythonTag), Pattern::free_text({})));
      }
    }
    return Pattern::choice(std::move(options));
  }

  // Bare code has no schema to hold it to, so it is left out where a call is forced.
  [[nodiscard]] bool has_python_tag() const {
    return plan_.calling == Calling::kAllowed && plan_.syntax.uses(kPythonTag);
  }

  [[nodiscard]] Pattern calls() const {
    if (!plan_.allows_parallel_calls) return call();
    return in_turn(call(), Pattern::repeat(in_turn(literal(family_.call_separator), call()), 0));
  }

  // Perhaps none. A call may begin inside reasoning, so it may stay open where one follows.
  [[nodiscard]] Pattern reasoning(bool may_stay_open) const {
    if (tags_.opening.empty() || !is_before_answer()) return literal("");
    std::vector<std::string> ends =
        plan_.calling == Calling::kForced ? call_triggers(plan_) : std::vector<std::string>();
    ends.emplace_back(tags_.closing);
    Pattern closing = in_turn(literal(tags_.closing), Pattern::repeat(literal("\n"), 0, 2));
    Pattern rest = in_turn(Pattern::free_text(std::move(ends)), may_stay_open ? maybe(closing) : closing);
    return plan_.start == Place::kReasoning ? rest : maybe(in_turn(literal(tags_.opening), std::move(rest)));
  }

  // Up to where a call or the end may come: reasoning that stays open, or else text.
  [[nodiscard]] Pattern open_reasoning_or_text() const {
    return either(reasoning(/*may_stay_open=*/true),
                  in_turn(reasoning(/*may_stay_open=*/false), answer_header(), text()));
  }

  [[nodiscard]] Pattern answer_header() const {
    return literal(family_.layout == Layout::kRecipients && is_before_answer() ? "all\n" : "");
  }

  [[nodiscard]] Pattern answer_alone() const {
    if (format_) return in_turn(reasoning(/*may_stay_open=*/false), answer_header(), *format_);
    if (family_.layout == Layout::kRecipients) return in_turn(answer_header(), text());
    if (family_.layout == Layout::kWholeReply && has_python_tag()) return in_turn(maybe(literal(kPythonTag)), text());
    return open_reasoning_or_text();
  }

  [[nodiscard]] Pattern lead_to_call() const {
    if (family_.layout == Layout::kWholeReply && is_before_answer()) return maybe(literal(kPythonTag));
    if (family_.layout != Layout::kRecipients) return literal("");
    const bool may_speak = plan_.calling == Calling::kAllowed && !format_;
    Pattern lead = in_turn(may_speak ? in_turn(answer_header(), text()) : literal(""), literal(family_.call_separator));
    if (!is_before_answer()) return lead;
    return may_speak ? maybe(std::move(lead)) : literal("");
  }

  [[nodiscard]] Pattern text_and_calls() const {
    return in_turn(open_reasoning_or_text(),
                   plan_.allows_parallel_calls ? Pattern::repeat(in_turn(call(), text()), 0) : maybe(call()));
  }

  // A call ends the reply, so there is at most one.
  [[nodiscard]] Pattern channel_call() const {
    std::vector<Pattern> options;
    for (const Tool& tool : plan_.tools) {
      options.push_back(in_turn(either(literal(spell(family_.call_opening, tool.name)),
                                       literal(spell(" to=functions.*<|channel|>commentary", tool.name))),
                                message_opening(), arguments(tool)));
    }
    return Pattern::choice(std::move(options));
  }

  static Pattern message_opening() {
    return in_turn(maybe(either(literal(" json"), literal(" <|constrain|>json"))), literal("<|message|>"));
  }

  [[nodiscard]] Pattern channels() const {
    const Pattern body = Pattern::free_text({std::string(tags_.closing)});
    const Pattern next_message = literal("<|end|><|start|>assistant");
    const Pattern body_and_next = in_turn(body, next_message);
    const Pattern& answer = format_ ? *format_ : body;
    const bool is_forced = plan_.calling == Calling::kForced;
    if (!is_before_answer()) return is_forced ? in_turn(next_message, channel_call()) : answer;

    std::vector<Pattern> endings;
    if (!is_forced) endings.push_back(in_turn(literal("<|channel|>final"), message_opening(), answer));
    if (plan_.may_call()) endings.push_back(channel_call());
    const bool may_announce = plan_.calling == Calling::kAllowed && !format_;
    return in_turn(
        plan_.start == Place::kReasoning ? body_and_next : maybe(in_turn(literal(tags_.opening), body_and_next)),
        may_announce ? maybe(in_turn(literal("<|channel|>commentary<|message|>"), body_and_next)) : literal(""),
        Pattern::choice(std::move(endings)));
  }

  const ReplyPlan& plan_;
  const Family& family_;
  const ReasoningTags& tags_;
  const std::optional<Pattern>& format_;
};

}  // namespace

engine::ReplyRules make_reply_rules(const ReplyPlan& plan, const std::optional<Pattern>& answer_format,
                                    int reasoning_budget_tokens) {
  engine::ReplyRules rules{.end_tokens = plan.end_tokens};
  const ReasoningTags& tags = plan.syntax.reasoning;
  if (reasoning_budget_tokens >= 0 && !tags.opening.empty() && plan.start != Place::kAnswer) {
    rules.reasoning_budget = {.max_tokens = reasoning_budget_tokens,
                              .opening = std::string(plan.start == Place::kReasoning ? "" : tags.opening),
                              .closing = std::string(tags.closing),
                              .other_ends = plan.may_call() ? call_triggers(plan) : std::vector<std::string>()};
  }
  // A model with channels could get round its budget with a second message of reasoning.
  const bool limits_messages = rules.reasoning_budget && plan.syntax.family->layout == Layout::kChannels;
  if (answer_format || plan.calling != Calling::kNoTools || limits_messages) {
    rules.pattern = PatternWriter(plan, answer_format).reply();
  }
  return rules;
}

}  // namespace outrider::server::chat
