#include "config/mentions.h"

#include <algorithm>
#include <cctype>

#include "config/words.h"

namespace outrider::config {
namespace {

// "-1" is a value.
bool looks_like_flag(std::string_view argument) {
  return argument.size() > 1 && argument[0] == '-' &&
         (argument[1] == '-' || std::isalpha(static_cast<unsigned char>(argument[1])) != 0);
}

FlagSet::Match find_typed_flag(const FlagSet& flags, std::string name) {
  if (!looks_like_flag(name)) return {};
  if (!name.starts_with("--")) return flags.find(name);
  std::ranges::replace(name, '_', '-');
  const FlagSet::Match match = flags.find(name);
  return match.flag == nullptr && name.size() > 3 && name[2] != '-' ? flags.find(name.substr(1)) : match;  // --ngl
}

class ArgumentReader {
 public:
  ArgumentReader(const FlagSet& flags, const std::vector<std::string>& arguments)
      : flags_(flags), arguments_(arguments) {}

  std::vector<Mention> read() {
    std::vector<Mention> mentions;
    while (has_more()) {
      const std::string& argument = arguments_[next_++];
      if (argument == "--" && !has_more()) break;
      if (!looks_like_flag(argument)) refuse_stray(argument);
      mentions.push_back(read_flag(argument));
    }
    return mentions;
  }

 private:
  [[nodiscard]] bool has_more() const { return next_ < arguments_.size(); }
  [[nodiscard]] bool value_follows() const { return has_more() && !looks_like_flag(arguments_[next_]); }

  Mention read_flag(const std::string& argument) {
    const std::string name = argument.substr(0, argument.find('='));
    const FlagSet::Match match = find_typed_flag(flags_, name);
    if (match.flag == nullptr) {
      // A quoted "--flag value" is one argument, and its value may be a secret.
      const std::string first_word = name.substr(0, name.find(' '));
      const std::string closest(flags_.closest_name(first_word, "-"));
      throw UsageError("unknown flag " + one_line(first_word) + (first_word == name ? "" : " ...") +
                       (closest.empty() ? "; --help lists the flags" : "; did you mean " + closest + "?"));
    }
    const std::string_view form = match.flag->value_name;
    std::string text = name.size() < argument.size() ? argument.substr(name.size() + 1) : read_values(name, form);
    while (form.ends_with("...") && value_follows()) text += "," + arguments_[next_++];
    return make_mention(match, {name, text});
  }

  std::string read_values(const std::string& name, std::string_view form) {
    if (form.empty()) return "on";
    if (form.starts_with('[') && form.ends_with(']')) return value_follows() ? arguments_[next_++] : "on";
    std::string text;
    for (size_t i = 0; i < split_words(form).size(); ++i) {
      if (!has_more()) throw UsageError(name + " needs a value: " + name + " " + std::string(form));
      text += (i == 0 ? "" : " ") + arguments_[next_++];
    }
    return text;
  }

  // A second key, or a key whose flag was taken for another flag's value, must not reach the log.
  [[noreturn]] void refuse_stray(const std::string& argument) const {
    const size_t position = next_ - 1;
    for (size_t i = position - std::min<size_t>(position, 2); i < position; ++i) {
      const std::string name = arguments_[i].substr(0, arguments_[i].find('='));
      if (const Flag* flag = find_typed_flag(flags_, name).flag; flag != nullptr && flag->is_secret) {
        throw UsageError("unexpected argument after " + name + "; look for a missing value or a stray space");
      }
    }
    throw UsageError("unexpected argument \"" + one_line(argument) + "\"; --help lists the flags");
  }

  const FlagSet& flags_;
  const std::vector<std::string>& arguments_;
  size_t next_ = 0;
};

}  // namespace

Mention make_mention(const FlagSet::Match& match, const FlagValue& value) {
  if (!match.flag->is_switch()) return {match.flag, value};
  return {match.flag, value.with_text(value.is_on() != match.is_negation ? "on" : "off")};
}

bool names_a_setting(std::string_view variable) {
  return variable.starts_with("LLAMA_ARG_") || variable.starts_with("OUTRIDER_ARG_");
}

std::vector<Mention> read_arguments(const FlagSet& flags, const std::vector<std::string>& arguments) {
  return ArgumentReader(flags, arguments).read();
}

std::vector<Mention> read_environment(FlagSet& flags, const std::map<std::string, std::string>& environment) {
  std::vector<Mention> mentions;
  for (const Flag& flag : flags.flags()) {
    for (const std::string_view variable : split_words(flag.variables)) {
      const auto entry = environment.find(std::string(variable));
      if (entry == environment.end()) continue;
      const FlagValue value(entry->first, entry->second);
      if (trim(value.text()).empty()) {
        flags.ignore(value, "it is empty");
        continue;
      }
      mentions.push_back(make_mention({&flag}, value));
      break;
    }
  }
  for (const auto& [variable, text] : environment) {
    if (!names_a_setting(variable)) continue;
    const FlagSet::Match match = flags.find(variable);
    // As in llama-server, LLAMA_ARG_NO_X turns X off whatever its value, and beats LLAMA_ARG_X.
    if (match.is_negation) mentions.push_back({match.flag, {variable, "off"}});
    if (match.flag != nullptr) continue;
    const std::string closest(flags.closest_name(variable, variable.substr(0, variable.find('_'))));
    flags.ignore({one_line(variable), text},
                 "no setting has that name" + (closest.empty() ? "" : "; did you mean " + closest + "?"));
  }
  return mentions;
}

}  // namespace outrider::config
