#include "server/chat/history.h"

#include <algorithm>
#include <iterator>
#include <map>
#include <string_view>
#include <utility>

namespace outrider::server::chat {
namespace {

void append_paragraph(std::string& text, std::string_view paragraph) {
  if (!text.empty() && !paragraph.empty()) text += "\n\n";
  text += paragraph;
}

// For a source whose content ends the target's, but for `num_later_bytes`.
void copy_quoted_ranges(ChatMessage& target, const ChatMessage& source, size_t num_later_bytes = 0) {
  const size_t offset = target.content.size() - num_later_bytes - source.content.size();
  for (const auto [begin, end] : source.quoted_ranges) target.quoted_ranges.push_back({offset + begin, offset + end});
}

void append_content(ChatMessage& target, const ChatMessage& source) {
  append_paragraph(target.content, source.content);
  copy_quoted_ranges(target, source);
}

void write_result_as_text(ChatMessage& result) {
  const std::string closing = "\n</tool_response>";
  ChatMessage text{.role = "user", .content = "<tool_response>\n" + result.content + closing};
  copy_quoted_ranges(text, result, closing.size());
  result = std::move(text);
}

// For each call of the message at `caller`, the index of its result, or 0. Those without a fitting id pair up in order.
std::vector<size_t> find_results(const History& history, size_t caller) {
  const std::vector<ToolCall>& calls = history[caller].calls;
  std::vector<size_t> results(calls.size());
  if (calls.empty()) return results;
  std::multimap<std::string_view, size_t> unanswered;
  for (size_t i = 0; i < calls.size(); ++i) unanswered.emplace(calls[i].id, i);
  std::vector<size_t> unpaired;
  for (size_t i = caller + 1; i < history.size() && history[i].role == "tool"; ++i) {
    const auto call = unanswered.lower_bound(history[i].call_id);
    if (call == unanswered.end() || call->first != history[i].call_id) {
      unpaired.push_back(i);
    } else {
      results[call->second] = i;
      unanswered.erase(call);
    }
  }
  auto next = unpaired.begin();
  for (size_t& result : results) {
    if (result == 0 && next != unpaired.end()) result = *next++;
  }
  return results;
}

void erase_all(std::string& text, std::string_view part) {
  std::string kept;
  for (const char byte : text) {
    kept += byte;
    if (kept.ends_with(part)) kept.resize(kept.size() - part.size());
  }
  text = std::move(kept);
}

}  // namespace

void mark_quoted_text(History& history) {
  for (ChatMessage& message : history) {
    if (message.role == "user" || message.role == "tool") message.quoted_ranges = {{0, message.content.size()}};
  }
}

void keep_one_system_message(History& history) {
  History kept;
  for (ChatMessage& message : history) {
    if (message.role == "system" && !kept.empty()) {
      if (kept.back().role == "system" || kept.back().role == "tool") {
        append_content(kept.back(), message);
        continue;
      }
      message.role = "user";
    }
    kept.push_back(std::move(message));
  }
  history = std::move(kept);
}

void fold_system_message(History& history) {
  if (history[0].role != "system") return;
  history[0].role = "user";
  if (history.size() == 1 || history[1].role != "user") return;
  append_content(history[0], history[1]);
  history.erase(history.begin() + 1);
}

void separate_calls(History& history) {
  History separated;
  std::vector<bool> is_placed(history.size());
  for (size_t i = 0; i < history.size(); ++i) {
    if (is_placed[i]) continue;
    const std::vector<size_t> results = find_results(history, i);
    std::vector<ToolCall> calls = std::exchange(history[i].calls, {});
    separated.push_back(std::move(history[i]));
    for (size_t k = 0; k < calls.size(); ++k) {
      if (k > 0) separated.push_back({.role = "assistant"});
      separated.back().calls.push_back(std::move(calls[k]));
      if (results[k] == 0) continue;
      separated.push_back(std::move(history[results[k]]));
      is_placed[results[k]] = true;
    }
  }
  history = std::move(separated);
}

void write_lone_results_as_text(History& history) {
  std::vector<bool> has_call(history.size());
  for (size_t i = 0; i < history.size(); ++i) {
    if (history[i].role == "tool" && !has_call[i]) write_result_as_text(history[i]);
    for (const size_t result : find_results(history, i)) has_call[result] = true;
  }
}

void complete_messages(History& history) {
  size_t num_calls = 0;
  for (size_t i = 0; i < history.size(); ++i) {
    if (history[i].role == "assistant" && !history[i].reasoning) history[i].reasoning = "";
    const std::vector<size_t> results = find_results(history, i);
    for (size_t k = 0; k < results.size(); ++k) {
      ToolCall& call = history[i].calls[k];
      call.id = "c" + std::to_string(10'000'000 + num_calls++);
      if (results[k] == 0) continue;
      history[results[k]].call_id = call.id;
      history[results[k]].name = call.name;
    }
  }
}

void alternate_roles(History& history) {
  History joined;
  for (ChatMessage& message : history) {
    if (!joined.empty() && joined.back().role == message.role && message.role != "tool") {
      append_content(joined.back(), message);
      std::ranges::move(message.calls, std::back_inserter(joined.back().calls));
      continue;
    }
    if (message.role == "assistant" && (joined.empty() || joined.back().role == "system")) {
      joined.push_back({.role = "user"});
    }
    joined.push_back(std::move(message));
  }
  history = std::move(joined);
}

void write_results_as_text(History& history) {
  for (ChatMessage& message : history) {
    if (message.role == "tool") write_result_as_text(message);
  }
}

void write_calls_as_text(History& history) {
  for (ChatMessage& message : history) {
    for (const ToolCall& call : std::exchange(message.calls, {})) {
      append_paragraph(message.content, "<tool_call>\n{\"name\": \"" + call.name + "\", \"arguments\": " +
                                            (call.arguments.empty() ? "{}" : call.arguments) + "}\n</tool_call>");
    }
  }
}

void suit_channels(History& history) {
  constexpr std::string_view kAnalysis = "<|channel|>analysis<|message|>";
  constexpr std::string_view kEnd = "<|end|>";
  for (ChatMessage& message : history) {
    if (message.role != "assistant") continue;
    // This is how reasoning comes back if it was not extracted.
    if (const size_t end = message.content.find(kEnd);
        message.content.starts_with(kAnalysis) && end != std::string::npos) {
      message.reasoning = message.content.substr(kAnalysis.size(), end - kAnalysis.size());
      message.content.erase(0, end + kEnd.size());
    }
    if (message.reasoning && !message.calls.empty())
      append_paragraph(*message.reasoning, std::exchange(message.content, {}));
    for (const std::string_view header : {kAnalysis, std::string_view("<|channel|>final<|message|>")}) {
      erase_all(message.content, header);
      if (message.reasoning) erase_all(*message.reasoning, header);
    }
  }
}

}  // namespace outrider::server::chat
