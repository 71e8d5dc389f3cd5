// The format of --config, which docs/cli.md describes. No error shows a line, since any may hold a key.
#include <algorithm>
#include <cctype>

#include "config/mentions.h"
#include "config/words.h"

namespace outrider::config {
namespace {

constexpr int kFormatVersion = 1;
constexpr size_t kMaxSettings = 1000;

bool starts_comment(std::string_view text) { return text.starts_with('#') || text.starts_with(';'); }

// A comment follows a space, outside double quotes, so that "a;b" and JSON stay whole.
std::string_view without_comment(std::string_view text) {
  bool is_quoted = false;
  for (size_t i = 0; i < text.size(); ++i) {
    if (is_quoted && text[i] == '\\') {
      ++i;
    } else if (text[i] == '"') {
      is_quoted = !is_quoted;
    } else if (!is_quoted && (text[i] == ' ' || text[i] == '\t') && starts_comment(text.substr(i + 1))) {
      return trim(text.substr(0, i));
    }
  }
  return trim(text);
}

// Between double quotes \" and \\ are escapes. Other backslashes stay, for the sake of regular expressions.
std::string unquoted(const FlagValue& written) {
  const std::string_view text = trim(written.text());
  if (!text.starts_with('"') && !text.starts_with('\'')) return std::string(without_comment(written.text()));
  std::string value;
  for (size_t i = 1; i < text.size(); ++i) {
    if (text[i] == text[0]) {
      const std::string_view rest = trim(text.substr(i + 1));
      return rest.empty() || starts_comment(rest) ? value : std::string(without_comment(text));  // "a","b" is a list
    }
    if (text[0] == '"' && (text.substr(i, 2) == "\\\"" || text.substr(i, 2) == "\\\\")) ++i;
    value += text[i];
  }
  written.refuse("has a quote that is not closed");
}

// The exact case goes first, since -c and -C are different flags.
FlagSet::Match find_setting(const FlagSet& flags, std::string_view name) {
  std::string variable(name);
  for (char& c : variable) c = c == '-' ? '_' : static_cast<char>(std::toupper(static_cast<unsigned char>(c)));
  std::string bare(name.substr(std::min(name.find_first_not_of('-'), name.size())));
  std::ranges::replace(bare, '_', '-');
  for (const std::string& spelling : {"-" + bare, "--" + lower_case(bare), "-" + lower_case(bare), variable}) {
    if (const FlagSet::Match match = flags.find(spelling); match.flag != nullptr) return match;
  }
  return {};
}

class ConfigReader {
 public:
  ConfigReader(const FlagSet& flags, const std::filesystem::path& file, const std::string& home)
      : flags_(flags), file_(file), home_(home) {}

  std::vector<Mention> read(std::string_view text) && {
    for (size_t start = 0; start < text.size();) {
      const size_t end = std::min(text.find('\n', start), text.size());
      ++line_number_;
      read_line(trim(text.substr(start, end - start)));
      start = end + 1;
    }
    return std::move(mentions_);
  }

 private:
  [[nodiscard]] std::string place() const {
    return one_line(file_.string()) + ":" + std::to_string(line_number_) + ": ";
  }

  void read_line(std::string_view line) {
    if (line.empty() || starts_comment(line)) return;
    if (line.starts_with('[')) return read_section(lower_case(without_comment(line)));
    if (line.starts_with("export ")) line = trim(line.substr(line.find(' ')));
    const std::string_view name = line.substr(0, line.find_first_of("=: \t\xC2"));
    const std::string_view rest = trim(line.substr(name.size()));
    const bool has_value = rest.starts_with('=');
    const FlagValue written(place() + one_line(name), has_value ? std::string(rest.substr(1)) : "on",
                            file_.parent_path());
    if (has_value && lower_case(name) == "version") return check_version(written.with_text(unquoted(written)));

    const FlagSet::Match match = find_setting(flags_, name);
    if (match.flag == nullptr) refuse_unknown(name, has_value && rest.find_first_not_of('=') != std::string_view::npos);
    if (!match.flag->store) written.refuse("belongs on the command line");
    const bool may_stand_alone = match.flag->is_switch() || match.flag->value_name.ends_with(']');
    if (!has_value && !(may_stand_alone && (rest.empty() || starts_comment(rest)))) {
      written.refuse("needs \"=\" and then its value");
    }
    if (mentions_.size() == kMaxSettings) written.refuse("is past the limit of 1,000 settings in a file");
    std::string text = unquoted(written);
    if (text.starts_with("~/") && !home_.empty()) text.replace(0, 1, home_);
    mentions_.push_back(make_mention(match, written.with_text(text)));
  }

  // The two sections of llama.cpp's config.ini that apply to a single model.
  void read_section(const std::string& header) const {
    if (header == "[*]" || header == "[default]") return;
    throw UsageError(place() + "a file describes one server, so the only sections are [*] and [default]");
  }

  static void check_version(const FlagValue& version) {
    if (version.integer(1) == kFormatVersion) return;
    version.refuse(version.word() + " needs a newer Outrider; this one reads version " +
                   std::to_string(kFormatVersion));
  }

  // A word that stands alone may be a key, in a key file that was named by mistake.
  [[noreturn]] void refuse_unknown(std::string_view name, bool has_value) const {
    std::string_view closest = flags_.closest_name(name, "");
    while (closest.starts_with('-')) closest.remove_prefix(1);
    const std::string advice = closest.empty() ? "" : "; did you mean " + std::string(closest) + "?";
    if (!has_value) throw UsageError(place() + "expected NAME = VALUE" + advice);
    throw UsageError(place() + "unknown setting \"" + one_line(name) + "\"" + advice);
  }

  const FlagSet& flags_;
  const std::filesystem::path& file_;
  const std::string& home_;
  int line_number_ = 0;
  std::vector<Mention> mentions_;
};

}  // namespace

std::vector<Mention> read_config(const FlagSet& flags, std::string_view text, const std::filesystem::path& file,
                                 const std::string& home) {
  return ConfigReader(flags, file, home).read(text);
}

}  // namespace outrider::config
