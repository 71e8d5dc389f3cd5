#include "server/chat/form.h"

namespace outrider::server::chat {
namespace {

constexpr FormMatch kPartialMatch{.status = FormMatch::Status::kPartial};

FormMatch match_from(std::string_view form, std::string_view text, size_t position, std::span<const Tool> tools);

FormMatch match_name(std::string_view rest_of_form, std::string_view text, size_t position,
                     std::span<const Tool> tools) {
  const std::string_view rest = text.substr(position);
  for (const Tool& tool : tools) {
    if (rest.size() < tool.name.size() && tool.name.starts_with(rest)) return kPartialMatch;
    if (!rest.starts_with(tool.name)) continue;
    FormMatch match = match_from(rest_of_form, text, position + tool.name.size(), tools);
    match.tool = &tool;
    if (match.status != FormMatch::Status::kNone) return match;
  }
  return {};
}

FormMatch match_from(std::string_view form, std::string_view text, size_t position, std::span<const Tool> tools) {
  for (; !form.empty(); form.remove_prefix(1)) {
    if (form[0] == '*') return match_name(form.substr(1), text, position, tools);
    if (position == text.size()) return kPartialMatch;
    if (form[0] == '^') {
      while (position < text.size() && is_space(text[position])) ++position;
    } else if (form[0] == '~') {
      if (text[position] != ' ' && text[position] != '<') return {};
      position = text.find(form.substr(1), position);
      if (position == std::string_view::npos) return kPartialMatch;
    } else if (form[0] != text[position++]) {
      return {};
    }
  }
  return {.status = FormMatch::Status::kFull, .num_bytes = position};
}

}  // namespace

FormMatch match_form(std::string_view form, std::string_view text, std::span<const Tool> tools) {
  const FormMatch match = match_from(form, text.substr(0, kMaxMarkerBytes), 0, tools);
  return match.status == FormMatch::Status::kPartial && text.size() >= kMaxMarkerBytes ? FormMatch() : match;
}

}  // namespace outrider::server::chat
