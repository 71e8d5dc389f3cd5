#include "server/hub/fetch_model.h"

#include <algorithm>
#include <array>
#include <functional>
#include <optional>

#include "engine/formats/hf_config.h"
#include "engine/formats/hf_encoder.h"
#include "engine/formats/safetensors.h"
#include "server/hub/download.h"
#include "server/hub/http_get.h"
#include "server/hub/selection.h"

namespace outrider::hub {
namespace {

namespace fs = std::filesystem;

constexpr const char* kConfigFile = "config.json";
constexpr std::array<const char*, 9> kTextFiles{
    "generation_config.json", "tokenizer.json",          "tokenizer.model",
    "tokenizer_config.json",  "special_tokens_map.json", "added_tokens.json",
    "chat_template.jinja",    "chat_template.json",      "additional_chat_templates/tool_use.jinja"};

// A commit's files, on the hub or in the cache.
struct Snapshot {
  fs::path folder;
  std::vector<std::string> paths;
  std::function<void(const std::string& path)> make_present;

  [[nodiscard]] bool has(const std::string& path) const { return std::ranges::find(paths, path) != paths.end(); }

  template <typename Paths>
  void obtain(const Paths& wanted) const {
    for (const std::string& path : wanted) {
      if (!has(path)) throw HubError(engine::printable(path) + " is missing");
    }
    for (const std::string& path : wanted) make_present(path);
  }
};

void obtain_safetensors(const Snapshot& snapshot) try {
  const bool is_sharded = !snapshot.has(engine::kSafetensorsFile);
  if (!snapshot.has(kConfigFile) || (is_sharded && !snapshot.has(engine::kSafetensorsIndex))) {
    throw HubError("the repository holds neither a GGUF model nor a safetensors one with its config.json");
  }
  // An unsupported model is refused before its weights are fetched.
  snapshot.make_present(kConfigFile);
  if (!engine::is_hf_encoder(snapshot.folder)) {
    engine::in_member(kConfigFile, [&] { return engine::read_hf_config(snapshot.folder / kConfigFile); });
  }

  for (const char* path : kTextFiles) {
    if (snapshot.has(path)) snapshot.make_present(path);
  }
  for (const std::string& path : snapshot.paths) {
    if (path == "modules.json" || path.ends_with("Pooling/config.json")) snapshot.make_present(path);
  }
  if (!is_sharded) return snapshot.make_present(engine::kSafetensorsFile);
  snapshot.make_present(engine::kSafetensorsIndex);
  const fs::path index = snapshot.folder / engine::kSafetensorsIndex;
  snapshot.obtain(engine::in_member(index, [&] { return engine::read_shard_names(index); }));
} catch (const engine::ModelError& error) {
  throw HubError(error.what());
}

fs::path obtain_model(const Snapshot& snapshot, const ModelSpec& model) {
  const std::vector<std::string> parts = select_gguf(snapshot.paths, model.quant, model.draft_prefixes);
  if (parts.empty()) {
    obtain_safetensors(snapshot);
    return snapshot.folder;
  }
  snapshot.obtain(parts);
  return snapshot.folder / parts.front();
}

std::optional<fs::path> find_in_cache(const RepoCache& cache, const ModelSpec& model) {
  for (const fs::path& folder : cache.snapshots()) {
    try {
      return obtain_model({folder, list_snapshot(folder), [](const std::string&) {}}, model);
    } catch (const HubError&) {
      continue;  // an older snapshot may hold it
    }
  }
  return std::nullopt;
}

fs::path fetch_from_hub(const ModelSpec& model, const RepoCache& cache, const HubSettings& settings,
                        std::ostream& out) {
  const Listing listing = list_repository(settings, model.repo);
  Snapshot snapshot{.folder = cache.snapshot(listing.commit)};
  for (const auto& [path, file] : listing.files) snapshot.paths.push_back(path);
  snapshot.make_present = [&](const std::string& path) {
    const RemoteFile& file = listing.files.at(path);
    if (holds(snapshot.folder / path, file)) return;
    if (file.hash.empty()) {
      throw HubError("the hub gives no hash for " + path +
                     "; if the repository is gated, ask for access and set HF_TOKEN");
    }
    download_blob(settings, "/" + model.repo + "/resolve/" + listing.commit + "/" + escape_path(path), file, cache,
                  out);
    cache.link(listing.commit, file);
  };
  fs::path result = obtain_model(snapshot, model);
  cache.set_main(listing.commit);
  return result;
}

fs::path fetch_online(const ModelSpec& model, const RepoCache& cache, const HubSettings& settings, std::ostream& out) {
  std::string cause;
  try {
    return fetch_from_hub(model, cache, settings, out);
  } catch (const HubError& error) {
    cause = error.what();
  } catch (const fs::filesystem_error& error) {
    cause =
        "cannot write " + error.path1().string() + " (" + error.code().message() + "); HF_HUB_CACHE moves the cache";
  }
  // A server that started yesterday starts today, whatever has become of the network or the repository.
  const std::optional<fs::path> cached = find_in_cache(cache, model);
  if (!cached) throw HubError(cause);
  out << "using the cached copy of " << model.repo << ": " << cause << std::endl;
  return *cached;
}

}  // namespace

fs::path fetch_model(const std::string& spec, const HubSettings& settings, std::ostream& out,
                     const std::vector<std::string>& draft_prefixes) {
  ModelSpec model = parse_spec(spec);
  model.draft_prefixes = draft_prefixes;
  try {
    const RepoCache cache(settings.cache_folder, model.repo);
    if (!settings.offline) return fetch_online(model, cache, settings, out);
    if (const std::optional<fs::path> cached = find_in_cache(cache, model)) return *cached;
    throw HubError("HF_HUB_OFFLINE is set, and " + settings.cache_folder.string() + " holds no complete copy");
  } catch (const std::runtime_error& error) {
    throw HubError("cannot fetch " + engine::printable(spec) + ": " + error.what());
  }
}

}  // namespace outrider::hub
