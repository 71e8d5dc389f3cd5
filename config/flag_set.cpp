#include "config/flag_set.h"

#include <algorithm>
#include <memory>
#include <set>
#include <stdexcept>

#include "config/mentions.h"
#include "config/words.h"

namespace outrider::config {
namespace {

// Those that count, weakest first. A value that is overridden is never read, so it cannot be refused.
std::vector<Mention> merge_sources(const FlagSet& flags, const std::vector<std::vector<Mention>>& sources) {
  std::vector<Mention> merged;
  for (const std::vector<Mention>& source : sources) {
    std::set<const Flag*> rivals;
    for (const Mention& mention : source) rivals.insert(flags.find(mention.flag->rival).flag);
    std::erase_if(merged, [&rivals](const Mention& weaker) { return rivals.contains(weaker.flag); });
    merged.insert(merged.end(), source.begin(), source.end());
  }
  std::map<const Flag*, const Mention*> last;
  for (const Mention& mention : merged) last[mention.flag] = &mention;
  std::vector<Mention> counted;
  for (const Mention& mention : merged) {
    const Flag& flag = *mention.flag;
    const bool is_left_off = flag.is_switch() && !flag.has_negation() && !mention.value.is_on();
    if (flag.store && !is_left_off && (flag.adds_up || last[&flag] == &mention)) counted.push_back(mention);
  }
  return counted;
}

// One start shows all that has to change in a command line.
void store_all(const std::vector<Mention>& mentions) {
  constexpr int kMaxErrors = 20;
  std::string errors;
  int num_errors = 0;
  for (const auto& [flag, value] : mentions) {
    try {
      flag->store(value);
    } catch (const UsageError& error) {
      errors.append(errors.empty() ? "" : "\n").append(error.what());
      if (++num_errors == kMaxErrors) break;
    }
  }
  if (num_errors > 0) throw UsageError(errors);
}

std::string help_entry(const Flag& flag) {
  std::string entry = " ";
  for (const std::string_view name : split_words(flag.names)) {
    if (name != "|") entry.append(entry == " " ? " " : ", ").append(name);
  }
  if (!flag.is_switch()) entry.append(" ").append(flag.value_name);
  if (!flag.variables.empty()) entry.append("   (").append(flag.variables).append(")");
  return entry + "\n      " + flag.help + "\n";
}

}  // namespace

FlagSet::FlagSet(std::string command, std::string summary)
    : command_(std::move(command)), summary_(std::move(summary)) {
  begin_section("Flags");
  add({"-h --help --usage", "", "", "Print this help"});
}

void FlagSet::begin_section(std::string title, bool is_hidden) { sections_.push_back({std::move(title), is_hidden}); }

Flag& FlagSet::add(Flag flag) {
  constexpr std::string_view kPrefix = "LLAMA_ARG_";
  Flag& added = flags_.emplace_back(std::move(flag));
  sections_.back().flags.push_back(&added);
  bool is_negation = false;
  for (const std::string_view name : split_words(added.names)) {
    is_negation = is_negation || name == "|";
    if (name != "|") add_name(std::string(name), {&added, is_negation});
  }
  for (const std::string_view variable : split_words(added.variables)) {
    add_name(std::string(variable), {&added});
    if (is_negation && variable.starts_with(kPrefix)) {
      add_name(std::string(variable).insert(kPrefix.size(), "NO_"), {&added, true});
    }
  }
  return added;
}

void FlagSet::add_name(std::string name, Match match) {
  const auto [entry, is_new] = names_.emplace(std::move(name), match);
  if (!is_new) throw std::logic_error(entry->first + " is declared twice");
}

void FlagSet::add_switch(std::string_view names, std::string help, bool& is_on) {
  add({names, "", "", std::move(help), [&is_on](const FlagValue& value) { is_on = value.is_on(); }});
}

void FlagSet::add_text(std::string_view names, std::string_view value_name, std::string help, std::string& text) {
  add({names, value_name, "", std::move(help), [&text](const FlagValue& value) { text = value.text(); }});
}

void FlagSet::add_integer(std::string_view names, std::string help, int& value, int lowest, int highest) {
  add({names, "N", "", std::move(help),
       [&value, lowest, highest](const FlagValue& given) { value = given.integer(lowest, highest); }});
}

void FlagSet::add_integers(std::string_view names, std::string help, std::vector<int>& values, int lowest,
                           int highest) {
  const auto store = [&values, lowest, highest, given = std::make_shared<std::vector<int>>()](const FlagValue& list) {
    if (list.items().empty()) list.expect("one or more numbers");
    for (const FlagValue& item : list.items()) given->push_back(item.integer(lowest, highest));
    values = *given;
  };
  add({names, "N...", "", std::move(help), store}).adds_up = true;
}

void FlagSet::add_other_sources() {
  add({"--help-all", "", "", "Also list the flags of llama-server that are ignored or refused"});
  add({"--version", "", "", "Print the version"});
  add({"--config", "FILE", "OUTRIDER_ARG_CONFIG", "Read NAME = VALUE lines; variables and flags override them"});
}

std::optional<std::string> FlagSet::parse(const Sources& sources) {
  read_file_ = sources.read_file;
  const std::vector<Mention> arguments = read_arguments(*this, sources.arguments);
  for (const Mention& mention : arguments) {
    if (mention.flag == find("--help").flag) return help(/*shows_hidden=*/false);
    if (mention.flag == find("--help-all").flag) return help(/*shows_hidden=*/true);
    if (mention.flag == find("--version").flag) return "outrider " OUTRIDER_VERSION "\n";
  }
  const Flag* config = find("--config").flag;
  const std::vector<Mention> variables =
      config == nullptr ? std::vector<Mention>() : read_environment(*this, sources.environment);
  const std::string home = sources.environment.contains("HOME") ? sources.environment.at("HOME") : "";

  std::vector<std::vector<Mention>> by_strength;
  for (const std::vector<Mention>* source : {&variables, &arguments}) {
    for (const auto& [flag, file] : *source) {
      if (flag == config) by_strength.push_back(read_config(*this, read_text(file), file.path(), home));
    }
  }
  by_strength.insert(by_strength.end(), {variables, arguments});
  store_all(merge_sources(*this, by_strength));
  for (const std::function<void()>& step : finishing_steps_) step();
  return std::nullopt;
}

void FlagSet::ignore(const FlagValue& value, std::string_view reason) {
  notes_.push_back(value.origin() + " is ignored: " + std::string(reason));
}

std::string FlagSet::read_text(const FlagValue& file) const {
  std::string bytes;
  try {
    if (!read_file_) throw std::runtime_error("files are not read here");
    bytes = read_file_(file.path());
    if (bytes.find('\0') != std::string::npos) throw std::runtime_error("it is not text, or not saved as UTF-8");
  } catch (const std::runtime_error& error) {
    file.refuse("cannot read \"" + one_line(file.path().string()) + "\": " + error.what());
  }
  return plain_lines(bytes);
}

FlagSet::Match FlagSet::find(std::string_view name) const {
  const auto entry = names_.find(name);
  return entry == names_.end() ? Match{} : entry->second;
}

std::string_view FlagSet::closest_name(std::string_view typed, std::string_view prefix) const {
  std::vector<std::string_view> candidates;
  for (const auto& [name, match] : names_) {
    if (name.starts_with(prefix)) candidates.emplace_back(name);
  }
  return closest_word(typed, candidates);
}

std::string FlagSet::help(bool shows_hidden) const {
  std::string text = summary_ + "\nUsage: " + command_ + " [flags]\n";
  for (const Section& section : sections_) {
    if (section.is_hidden && !shows_hidden) continue;
    text += "\n" + section.title + ":\n";
    for (const Flag* flag : section.flags) text += help_entry(*flag);
  }
  return text;
}

}  // namespace outrider::config
