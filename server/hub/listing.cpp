#include "server/hub/listing.h"

#include <nlohmann/json.hpp>

#include "server/hub/http_get.h"
#include "server/hub/selection.h"
#include "server/hub/text.h"

namespace outrider::hub {
namespace {

using nlohmann::json;
using FilesByPath = std::map<std::string, RemoteFile>;

constexpr size_t kMaxReplyBytes = size_t{16} << 20;
constexpr int kMaxPages = 100;  // of a thousand files each
constexpr const char* kStrangeReply = "the reply is not what a Hugging Face hub sends; check HF_ENDPOINT";

struct Reply {
  json body;
  std::string link;
};

Reply get_json(const HubSettings& settings, const std::string& target) {
  std::string body;
  const auto append = [&](uint64_t /*offset*/, std::string_view piece) {
    if (body.size() + piece.size() > kMaxReplyBytes) throw HubError(kStrangeReply);
    body += piece;
  };
  std::string link = http_get(settings, {.target = target, .timeout_s = settings.listing_timeout_s, .on_data = append});
  return {json::parse(body), std::move(link)};
}

// From `<https://host/path?query>; rel="next"`. Only the query is used, so that the token stays with the endpoint,
// and so that mirrors work which pass the header on unchanged.
std::string next_page_query(const std::string& link) {
  const size_t relation = link.find("rel=\"next\"");
  if (relation == std::string::npos) return {};
  const size_t end = link.rfind('>', relation);
  const size_t start = link.find('?', link.rfind('<', end));
  if (end == std::string::npos || start > end) throw HubError(kStrangeReply);
  return link.substr(start, end - start);
}

void add_entry(const json& entry, FilesByPath& files) {
  if (entry.at("type") != "file") return;
  const bool is_large = entry.contains("lfs") && entry.at("lfs").is_object();
  const json& content = is_large ? entry.at("lfs") : entry;
  RemoteFile file{entry.at("path"), content.at("size"), content.at("oid")};
  if (!is_hex(file.hash, is_large ? kSha256Digits : kSha1Digits)) file.hash.clear();
  if (is_safe_path(file.path)) files[file.path] = file;
}

FilesByPath list_tree(const HubSettings& settings, const std::string& tree_route) {
  FilesByPath files;
  std::string query = "?recursive=true";
  for (int page = 0; !query.empty(); ++page) {
    if (page == kMaxPages) throw HubError("the repository has too many files to list");
    const Reply reply = get_json(settings, tree_route + query);
    for (const json& entry : reply.body) add_entry(entry, files);
    query = next_page_query(reply.link);
  }
  return files;
}

}  // namespace

Listing list_repository(const HubSettings& settings, const std::string& repo) try {
  const std::string api = "/api/models/" + repo;
  Listing listing{.commit = get_json(settings, api + "/revision/main").body.at("sha")};
  if (!is_hex(listing.commit, kSha1Digits)) throw HubError(kStrangeReply);
  try {
    listing.files = list_tree(settings, api + "/tree/" + listing.commit);
  } catch (const NotFoundError&) {
    // Some mirrors list only branches. If main has moved since, the changed files fail the check of their hashes.
    listing.files = list_tree(settings, api + "/tree/main");
  }
  return listing;
} catch (const json::exception&) {
  throw HubError(kStrangeReply);
}

}  // namespace outrider::hub
