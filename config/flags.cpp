// All flags share this file because CLI11 is slow to compile.
#include <CLI/CLI.hpp>
#include <algorithm>
#include <array>
#include <cctype>
#include <charconv>
#include <iostream>
#include <limits>
#include <string_view>
#include <utility>

#include "config/engine_flags.h"
#include "config/server_flags.h"

namespace outrider::config {
namespace {

// CLI11 reads "-ngl" as "-n gl", so these are declared with two dashes and translated on the way in and out.
constexpr std::array<std::string_view, 10> kSingleDashFlags = {"hf", "hfr", "ngl", "np",   "ub",
                                                               "fa", "md",  "hfd", "hfrd", "ngld"};
constexpr int kMaxCount = std::numeric_limits<int>::max();
constexpr int kMaxThreads = 4096;

std::string with_single_dashes(std::string text) {
  for (const std::string_view name : kSingleDashFlags) {
    const std::string declared = "--" + std::string(name);
    for (size_t at = text.find(declared); at != std::string::npos; at = text.find(declared, at + 1)) {
      const char next = text[at + declared.size()];
      if (std::isalnum(static_cast<unsigned char>(next)) == 0 && next != '-') text.erase(at, 1);
    }
  }
  return text;
}

class HelpFormatter final : public CLI::Formatter {
 public:
  std::string make_option_name(const CLI::Option* option, bool is_positional) const override {
    return with_single_dashes(CLI::Formatter::make_option_name(option, is_positional));
  }
};

bool is_flag(const std::string& argument) {
  return argument.size() > 1 && argument[0] == '-' &&
         (argument[1] == '-' || std::isalpha(static_cast<unsigned char>(argument[1])) != 0);
}

// Unknown flags are refused here, since CLI11 would take "-ctk" for "-c tk" and complain of a bad number.
std::vector<std::string> with_declared_spellings(const CLI::App& app, std::vector<std::string> arguments) {
  for (size_t i = 0; i < arguments.size() && arguments[i] != "--"; ++i) {
    if (!is_flag(arguments[i])) continue;
    const std::string typed = arguments[i].substr(0, arguments[i].find('='));
    const bool has_value = typed.size() < arguments[i].size();
    const bool is_single_dash = std::ranges::count(kSingleDashFlags, std::string_view(typed).substr(1)) > 0;
    const CLI::Option* option = app.get_option_no_throw(is_single_dash ? '-' + typed : typed);
    if (option == nullptr) throw CLI::ValidationError("unknown flag " + typed);
    if (is_single_dash) arguments[i].insert(0, 1, '-');
    if (!has_value && option->get_items_expected_min() > 0) ++i;
  }
  return arguments;
}

int parse_count(const std::string& flag, const std::string& text, int lowest, int highest) {
  int value = 0;
  const auto [end, error] = std::from_chars(text.data(), text.data() + text.size(), value);
  if (error != std::errc() || end != text.data() + text.size() || value < lowest || value > highest) {
    throw CLI::ValidationError(flag + " takes a whole number from " + std::to_string(lowest) + " to " +
                               std::to_string(highest) + ", not \"" + text + "\"");
  }
  return value;
}

// As in llama-server, a flag given twice has its last value.
CLI::Option* add_value(CLI::App& app, const std::string& names, const std::string& value_name, const std::string& help,
                       const std::function<void(const std::string&)>& store) {
  return app.add_option_function<std::string>(names, store, help)->type_name(value_name)->take_last();
}

// Where `lowest` is -1, that is llama-server's way to say "automatic", which the settings spell 0.
void add_count(CLI::App& app, const std::string& names, int& count, int lowest, int highest, const std::string& help) {
  add_value(app, names, "N", help,
            [&count, flag = names.substr(0, names.find(',')), lowest, highest](const auto& text) {
              count = std::max(0, parse_count(flag, text, lowest, highest));
            });
}

std::optional<int> parse_gpu_layers(const std::string& flag, const std::string& text) {
  const std::string word = CLI::detail::to_lower(text);
  if (word == "auto" || word == "-1") return std::nullopt;
  if (word == "all" || word == "-2") return kMaxCount;
  return parse_count(flag + ", besides auto and all,", text, 0, kMaxCount);
}

void check_flash_attention(const std::string& text) {
  constexpr std::array<std::string_view, 10> kWords = {"",      "on", "off", "auto",    "true",
                                                       "false", "1",  "0",   "enabled", "disabled"};
  if (std::ranges::count(kWords, CLI::detail::to_lower(text)) == 0) {
    throw CLI::ValidationError("-fa takes on, off or auto, not \"" + text + "\"");
  }
}

void add_list(CLI::App& app, const std::string& names, const std::string& value_name, std::vector<std::string>& items,
              const std::string& help) {
  const auto store = [&items, names](const std::string& text) {
    for (const std::string& item : CLI::detail::split(text, ',')) {
      if (std::string trimmed = CLI::detail::trim_copy(item); !trimmed.empty()) items.push_back(std::move(trimmed));
    }
    // An unset shell variable in `--api-key "$KEY"` must not leave the server open.
    if (items.empty()) throw CLI::ValidationError(names + " was given an empty value");
  };
  add_value(app, names, value_name, help, store)->join(',');
}

template <typename Value>
Value parse_choice(const std::string& flag, const std::string& text,
                   std::initializer_list<std::pair<std::string_view, Value>> choices) {
  const std::string word = CLI::detail::to_lower(CLI::detail::trim_copy(text));
  std::string names;
  for (const auto& [name, value] : choices) {
    if (name == word) return value;
    names.append(names.empty() ? "" : ", ").append(name);
  }
  throw CLI::ValidationError(flag + " takes one of " + names + ", not \"" + text + "\"");
}

std::vector<DraftType> parse_draft_types(const std::string& text) {
  using enum DraftType;
  std::vector<DraftType> types;
  for (const std::string& item : CLI::detail::split(text, ',')) {
    types.push_back(parse_choice<DraftType>("--spec-type", item,
                                            {{"none", kNone},
                                             {"draft-mtp", kMtp},
                                             {"draft-dspark", kDspark},
                                             {"draft-dflash", kDflash},
                                             {"ngram-simple", kNgram},
                                             {"ngram-map-k", kNgram},
                                             {"ngram-map-k4v", kNgram},
                                             {"ngram-mod", kNgram},
                                             {"ngram-cache", kNgram}}));
  }
  if (std::ranges::count(types, kNone) > 0) return {kNone};
  return types;
}

float parse_probability(const std::string& flag, const std::string& text) {
  float value = 0;
  const auto [end, error] = std::from_chars(text.data(), text.data() + text.size(), value);
  if (error == std::errc() && end == text.data() + text.size() && value >= 0 && value <= 1) return value;
  throw CLI::ValidationError(flag + " takes a number from 0 to 1, not \"" + text + "\"");
}

void add_draft_flags(CLI::App& app, DraftSettings& settings) {
  add_value(app, "--md,--model-draft,--spec-draft-model", "PATH", "An MTP, DSpark or DFlash drafter's GGUF file",
            [&settings](const std::string& text) { settings.model_path = text; });
  add_value(app, "--hfd,--hfrd,--hf-repo-draft,--spec-draft-hf", "OWNER/REPO[:QUANT]",
            "Download the drafter from Hugging Face",
            [&settings](const std::string& text) { settings.hub_model = text; });
  add_value(app, "--ngld,--gpu-layers-draft,--n-gpu-layers-draft,--spec-draft-ngl", "N",
            "Accepted and without effect: the drafter goes where the model is",
            [&settings](const std::string& text) { settings.num_gpu_layers = parse_gpu_layers("-ngld", text); });
  add_value(app, "--spec-type", "TYPES",
            "none, draft-mtp, draft-dspark, draft-dflash or ngram-simple (default: the draft file's, or the model's "
            "MTP head)",
            [&settings](const std::string& text) { settings.types = parse_draft_types(text); });
  add_value(app, "--spec-policy", "adaptive|fixed", "How a draft's length is chosen (default adaptive)",
            [&settings](const std::string& text) {
              settings.policy = parse_choice<DraftPolicy>(
                  "--spec-policy", text, {{"adaptive", DraftPolicy::kAdaptive}, {"fixed", DraftPolicy::kFixed}});
            });
  add_value(
      app, "--spec-draft-n-max,--draft-max,--draft", "N",
      "Most tokens in a draft (default: 3 if fixed, else the drafter's limit)",
      [&settings](const std::string& text) { settings.n_max = parse_count("--spec-draft-n-max", text, 0, kMaxCount); });
  add_count(app, "--spec-draft-n-min,--draft-min", settings.n_min, 0, DraftSettings::kMaxLength,
            "Drop a draft with fewer tokens (default 0)");
  add_value(app, "--spec-draft-p-min,--draft-p-min", "P", "Cut a draft before a token with less confidence (default 0)",
            [&settings](const std::string& text) { settings.p_min = parse_probability("--spec-draft-p-min", text); });
  add_value(app, "--spec-draft-sampling", "greedy|probabilistic",
            "How drafts are drawn; the output is the same (default probabilistic)",
            [&settings](const std::string& text) {
              settings.sampling = parse_choice<DraftSampling>(
                  "--spec-draft-sampling", text,
                  {{"greedy", DraftSampling::kGreedy}, {"probabilistic", DraftSampling::kProbabilistic}});
            });
}

void add_server_flags(CLI::App& app, ServerSettings& settings) {
  add_value(app, "--host", "ADDRESS", "Address to listen on (default 127.0.0.1)",
            [&settings](const std::string& text) { settings.host = text; });
  add_count(app, "--port", settings.port, 0, 65535, "Port to listen on (default 8080; 0 takes a free one)");
  add_list(app, "--api-key", "KEY", settings.api_keys, "Require one of these keys, separated by commas");
  add_list(app, "-a,--alias", "NAME", settings.aliases, "The model's names in the API, separated by commas");
  app.add_flag("--metrics", settings.metrics, "Serve Prometheus metrics at /metrics");
  app.set_version_flag("--version", "outrider " OUTRIDER_VERSION, "Print the version and exit");
}

}  // namespace

void add_engine_flags(CLI::App& app, EngineSettings& settings) {
  add_value(app, "-m,--model", "PATH", "A GGUF file, or a Hugging Face folder of safetensors",
            [&settings](const std::string& text) { settings.model_path = text; });
  add_value(app, "--hf,--hfr,--hf-repo", "OWNER/REPO[:QUANT]", "Download the model from Hugging Face",
            [&settings](const std::string& text) { settings.hub_model = text; });
  add_value(app, "--ngl,--gpu-layers,--n-gpu-layers", "N", "Layers on the GPU: a number, all, or auto (default)",
            [&settings](const std::string& text) { settings.num_gpu_layers = parse_gpu_layers("-ngl", text); });
  add_count(app, "-c,--ctx-size", settings.context_tokens, 0, kMaxCount,
            "Tokens in the pool that all sequences share (default: the model's length)");
  add_count(app, "--np,--parallel", settings.max_sequences, -1, kMaxCount,
            "Sequences that run at once; the rest queue (default: automatic)");
  add_count(app, "-t,--threads", settings.num_threads, -1, kMaxThreads, "CPU threads (default: one a physical core)");
  add_count(app, "-b,--batch-size", settings.batch_tokens, 0, kMaxCount, "Most tokens in a step (default: automatic)");
  add_count(app, "--ub,--ubatch-size", settings.micro_batch_tokens, 0, kMaxCount, "The same; the lower one holds");
  add_value(app, "--fa,--flash-attn", "[on|off|auto]", "Accepted and without effect: attention is always fused",
            check_flash_attention)
      ->expected(0, 1);
  add_draft_flags(app, settings.draft);
}

std::optional<int> parse_flags(CLI::App& app, const std::vector<std::string>& arguments) {
  app.formatter(std::make_shared<HelpFormatter>());
  app.get_formatter()->column_width(42);
  try {
    std::vector<std::string> stack = with_declared_spellings(app, arguments);
    std::ranges::reverse(stack);
    app.parse(stack);
    return std::nullopt;
  } catch (const CLI::Success& request) {
    return app.exit(request);
  } catch (const CLI::Error& error) {
    std::cerr << "error: " << with_single_dashes(error.what()) << "; --help lists the flags\n";
    return kUsageError;
  }
}

std::optional<int> parse_serve_flags(const std::vector<std::string>& arguments, EngineSettings& engine,
                                     ServerSettings& server) {
  CLI::App app("Serve a model over HTTP.", "outrider serve");
  add_engine_flags(app, engine);
  add_server_flags(app, server);
  return parse_flags(app, arguments);
}

}  // namespace outrider::config
