#include "server/hub/selection.h"

#include <algorithm>
#include <array>
#include <cctype>
#include <filesystem>

#include "engine/formats/gguf_model.h"
#include "engine/formats/printable.h"
#include "server/hub/hub_settings.h"
#include "server/hub/text.h"

namespace outrider::hub {
namespace {

constexpr std::array<const char*, 2> kDefaultQuants{"q4_k_m", "q8_0"};
constexpr std::array<const char*, 5> kDraftPrefixes{"mtp-", "dspark-", "dflash-", "eagle3-", "draft-"};

// The cache joins owner and name with "--", so neither may hold that.
bool is_repo_word(const std::string& word) {
  const auto is_allowed = [](unsigned char c) { return std::isalnum(c) != 0 || c == '-' || c == '_' || c == '.'; };
  return !word.empty() && word.size() <= 96 && word != "." && std::ranges::all_of(word, is_allowed) &&
         word.find("--") == std::string::npos && word.find("..") == std::string::npos;
}

struct Part {
  std::string prefix;
  int number = 1;
  int num_parts = 0;  // zero for a file that is not split
};

Part parse_part(const std::string& path) {
  constexpr std::string_view kPattern = "-#####-of-#####.gguf";
  if (path.size() < kPattern.size()) return {};
  const std::string suffix = path.substr(path.size() - kPattern.size());
  const auto fits = [](char wanted, char c) { return wanted == '#' ? c >= '0' && c <= '9' : wanted == c; };
  if (!std::ranges::equal(kPattern, suffix, fits)) return {};
  return {path.substr(0, path.size() - kPattern.size()), std::stoi(suffix.substr(1)), std::stoi(suffix.substr(10))};
}

// Vision encoders, draft models and importance matrices are GGUF files too.
bool starts_a_model(const std::string& path) {
  const std::string name = lowercase(std::filesystem::path(path).filename().string());
  return name.ends_with(".gguf") && name.find("mmproj") == std::string::npos && !name.starts_with("imatrix") &&
         !name.ends_with(".imatrix.gguf") && parse_part(path).number == 1 &&
         std::ranges::none_of(kDraftPrefixes, [&](const char* prefix) { return name.starts_with(prefix); });
}

// As a whole word, so that F16 does not find BF16, nor Q4_K find Q4_K_M. Both are in lower case.
bool names_quant(const std::string& path, const std::string& quant) {
  const std::string padded = "/" + path + "/";
  for (size_t at = padded.find(quant, 1); at != std::string::npos; at = padded.find(quant, at + 1)) {
    const char after = padded[at + quant.size()];
    if (std::isalnum(static_cast<unsigned char>(padded[at - 1])) == 0 &&
        (after == '.' || after == '-' || after == '/')) {
      return true;
    }
  }
  return false;
}

// The shortest name wins, so that Q4_K_M comes before UD-Q4_K_M.
const std::string* find_quant(const std::vector<std::string>& models, const std::string& quant) {
  const std::string* best = nullptr;
  for (const std::string& path : models) {
    if (names_quant(lowercase(path), quant) && (best == nullptr || path.size() < best->size())) best = &path;
  }
  return best;
}

const std::string& select_first_part(const std::vector<std::string>& models, const std::string& quant) {
  if (quant.empty()) {
    for (const char* preferred : kDefaultQuants) {
      if (const std::string* path = find_quant(models, preferred)) return *path;
    }
    return models.front();
  }
  if (const std::string* path = find_quant(models, lowercase(quant))) return *path;
  constexpr size_t kMaxListed = 40;
  std::string message = "no GGUF file matches " + engine::printable(quant);
  for (size_t i = 0; i < std::min(models.size(), kMaxListed); ++i) message += (i == 0 ? " among " : ", ") + models[i];
  throw HubError(message);
}

}  // namespace

ModelSpec parse_spec(const std::string& spec) {
  const size_t colon = spec.find(':');
  ModelSpec result{spec.substr(0, colon), colon == std::string::npos ? "" : spec.substr(colon + 1)};
  const size_t slash = result.repo.find('/');
  if (slash == std::string::npos || !is_repo_word(result.repo.substr(0, slash)) ||
      !is_repo_word(result.repo.substr(slash + 1))) {
    throw HubError(engine::printable(spec) + " is not of the form owner/repo or owner/repo:quant");
  }
  if (lowercase(result.quant) == "latest") result.quant.clear();
  return result;
}

bool is_safe_path(const std::string& path) {
  const std::string padded = "/" + path + "/";
  return std::ranges::none_of(std::array{"//", "/./", "/../", "\\"},
                              [&](const char* bad) { return padded.find(bad) != std::string::npos; }) &&
         std::ranges::none_of(path, [](unsigned char c) { return std::iscntrl(c) != 0; });
}

std::vector<std::string> select_gguf(const std::vector<std::string>& paths, const std::string& quant,
                                     const std::vector<std::string>& draft_prefixes) {
  std::vector<std::string> models;
  for (const std::string& prefix : draft_prefixes) {
    std::ranges::copy_if(paths, std::back_inserter(models), [&](const std::string& path) {
      const std::string name = lowercase(std::filesystem::path(path).filename().string());
      return name.starts_with(prefix) && name.ends_with(".gguf") && parse_part(path).number == 1;
    });
    if (!models.empty()) break;
  }
  if (models.empty()) std::ranges::copy_if(paths, std::back_inserter(models), starts_a_model);
  if (models.empty() && quant.empty()) return {};
  std::ranges::sort(models);

  std::vector<std::string> parts{select_first_part(models, quant)};
  const Part first = parse_part(parts.front());
  for (int index = 1; index < first.num_parts; ++index) {
    parts.push_back(first.prefix + engine::gguf_part_suffix(index, first.num_parts));
  }
  return parts;
}

}  // namespace outrider::hub
