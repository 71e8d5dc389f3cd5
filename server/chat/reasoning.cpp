#include "server/chat/reasoning.h"

namespace outrider::server::chat {
namespace {

using Json = nlohmann::ordered_json;

constexpr const char* kThinkingSwitch = "enable_thinking";

// The variables of one source. An effort turns reasoning on, unless that source also sets the switch.
Json with_reasoning(Json variables, std::optional<bool> reasoning, const std::string& effort, int budget_tokens) {
  if (!variables.is_object()) variables = Json::object();
  if (budget_tokens == 0) variables[kThinkingSwitch] = false;
  if (reasoning) variables[kThinkingSwitch] = *reasoning;
  if (effort == "none") {
    variables[kThinkingSwitch] = false;
  } else if (!effort.empty()) {
    variables["reasoning_effort"] = effort;
  }
  if (const auto level = variables.find("reasoning_effort"); level != variables.end() && level->is_string()) {
    variables.emplace(kThinkingSwitch, *level != "none");
  }
  return variables;
}

bool is_set_to(const Json& variables, const char* key, bool value) {
  const auto found = variables.find(key);
  return found != variables.end() && *found == value;
}

}  // namespace

Reasoning settle_reasoning(const ChatRequest& request, const config::ChatSettings& settings,
                           const Json& server_variables) {
  const std::optional<int>& own_budget = request.reasoning_budget_tokens;
  Json variables =
      with_reasoning(request.template_variables, request.reasoning, request.reasoning_effort, own_budget.value_or(-1));
  int budget_tokens = own_budget.value_or(settings.reasoning_budget_tokens);
  // The server's budget of 0 is a way to say "off", which the request overrides.
  if (!own_budget && budget_tokens == 0 && is_set_to(variables, kThinkingSwitch, true)) budget_tokens = -1;

  // The other way round would search the request's keys, which may be many, for each of them.
  const Json defaults = with_reasoning(server_variables, settings.reasoning, settings.reasoning_effort, budget_tokens);
  for (const auto& [key, value] : defaults.get_ref<const Json::object_t&>()) variables.emplace(key, Json(value));

  // Some templates call their switch `thinking`.
  const bool is_asked = own_budget || is_set_to(variables, "thinking", true);
  if (!request.reasons_unasked && !is_asked) variables.emplace(kThinkingSwitch, false);
  // Not every template has a switch, so reasoning that the prompt leaves possible is closed at once.
  if (is_set_to(variables, kThinkingSwitch, false)) budget_tokens = 0;
  return {std::move(variables), budget_tokens};
}

}  // namespace outrider::server::chat
