// A command's flags as a table, spelled as llama-server spells them. CLI11 and its kind read "-ngl" as "-n gl".
#pragma once

#include <deque>
#include <functional>
#include <map>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "config/flag_value.h"

namespace outrider::config {

inline constexpr int kUsageError = 2;  // the exit status for a bad command line

// The texts are string literals, with spaces between their words.
struct Flag {
  std::string_view names;  // "-c --ctx-size". A switch's negations follow a bar: "--ui | --no-ui"
  // "N" for one value, "START END" for two, "N..." for one or more, and "[on|off]" for one that is "on" if left out.
  // Empty for a switch, whose value is "on" or "off"; one without negations is stored only when it is on.
  std::string_view value_name;
  std::string_view variables;  // of the environment; the first that is set counts
  std::string help;
  std::function<void(const FlagValue&)> store;
  bool adds_up = false;    // every mention is stored, and not only the last
  bool is_secret = false;  // nothing near it is shown in an error
  std::string_view rival;  // a flag that is dropped if a weaker source gave it

  [[nodiscard]] bool is_switch() const { return value_name.empty(); }
  [[nodiscard]] bool has_negation() const { return names.find('|') != std::string_view::npos; }
};

// All that parsing looks at.
struct Sources {
  std::vector<std::string> arguments;
  std::map<std::string, std::string> environment;
  // Throws a std::runtime_error whose message is the cause. Without it no file can be named.
  std::function<std::string(const std::filesystem::path&)> read_file;
};

class FlagSet {
 public:
  struct Match {
    const Flag* flag = nullptr;
    bool is_negation = false;
  };

  // `command` is such as "outrider bench". The set starts with --help.
  FlagSet(std::string command, std::string summary);
  FlagSet(const FlagSet&) = delete;
  FlagSet& operator=(const FlagSet&) = delete;

  // Later flags stand under this title in the help. Those of a hidden section are shown by --help-all alone.
  void begin_section(std::string title, bool is_hidden = false);
  // What a flag stores into must outlive the parse. Throws std::logic_error if a name is taken.
  Flag& add(Flag flag);
  void add_switch(std::string_view names, std::string help, bool& is_on);
  void add_text(std::string_view names, std::string_view value_name, std::string help, std::string& text);
  void add_integer(std::string_view names, std::string help, int& value, int lowest, int highest = kMaxCount);
  // "--flag 1 2" or "--flag 1,2". The numbers replace those that `values` starts with.
  void add_integers(std::string_view names, std::string help, std::vector<int>& values, int lowest,
                    int highest = kMaxCount);
  // Adds --config, --help-all and --version, and has the environment read.
  void add_other_sources();
  // Runs once every flag is stored, for what several flags decide together.
  void on_finish(std::function<void()> step) { finishing_steps_.push_back(std::move(step)); }

  // Stores files' settings, then the environment's, then the arguments. If the help or the version is asked for, it
  // stores nothing and returns the text. Throws UsageError.
  std::optional<std::string> parse(const Sources& sources);

  // For `store` functions.
  void ignore(const FlagValue& value, std::string_view reason);
  [[nodiscard]] std::string read_text(const FlagValue& file) const;
  void export_variable(const std::string& name, const std::string& value) { exported_variables_[name] = value; }

  // One line for each setting that was accepted and has no effect.
  [[nodiscard]] const std::vector<std::string>& notes() const { return notes_; }
  [[nodiscard]] const std::map<std::string, std::string>& exported_variables() const { return exported_variables_; }

  [[nodiscard]] const std::deque<Flag>& flags() const { return flags_; }
  [[nodiscard]] Match find(std::string_view name) const;  // a flag with its dashes, or a variable
  // The closest of the names that start with `prefix`, or an empty one.
  [[nodiscard]] std::string_view closest_name(std::string_view typed, std::string_view prefix) const;

 private:
  struct Section {
    std::string title;
    bool is_hidden = false;
    std::vector<const Flag*> flags;
  };

  void add_name(std::string name, Match match);
  [[nodiscard]] std::string help(bool shows_hidden) const;

  std::string command_;
  std::string summary_;
  std::deque<Flag> flags_;  // a deque, since the others point into it
  std::vector<Section> sections_;
  std::map<std::string, Match, std::less<>> names_;
  std::vector<std::function<void()>> finishing_steps_;
  std::function<std::string(const std::filesystem::path&)> read_file_;
  std::vector<std::string> notes_;
  std::map<std::string, std::string> exported_variables_;
};

// Parses the arguments that follow a command's name, with this process's environment and files, and sets the exported
// variables; so call it before any thread starts. Returns the exit status if the program should stop here, having
// printed the help or the errors.
[[nodiscard]] std::optional<int> parse_flags(FlagSet& flags, const std::vector<std::string>& arguments);

// True if the environment holds a LLAMA_ARG_* or OUTRIDER_ARG_* variable.
[[nodiscard]] bool environment_has_settings();

}  // namespace outrider::config
