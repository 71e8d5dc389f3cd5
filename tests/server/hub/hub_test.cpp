#include <future>

#include "server/hub/fetch_model.h"
#include "server/hub/selection.h"
#include "tests/catch.h"
#include "tests/server/hub/mock_hub.h"
#include "tests/temp_folder.h"

namespace outrider::test {
namespace {

namespace fs = std::filesystem;
using Names = std::vector<std::string>;

constexpr const char* kModel = "m-Q4_K_M.gguf";
constexpr const char* kWeights = "0123456789";
constexpr const char* kConfig = R"({"model_type": "llama", "vocab_size": 2, "hidden_size": 8, "intermediate_size": 4,
  "num_hidden_layers": 2, "num_attention_heads": 2, "max_position_embeddings": 64})";

struct HubFixture {
  HubFixture() { hub.files = {{kModel, kWeights}}; }

  fs::path fetch(const std::string& spec = "owner/repo") { return hub::fetch_model(spec, settings, out); }

  void leave_partial_file(const std::string& bytes) const {
    folder.write(repo / "blobs" / (sha256(kWeights) + ".incomplete"), bytes);
  }

  std::vector<uint64_t> download_starts() {
    std::vector<uint64_t> starts;
    for (const MockRequest& request : hub.file_server.take_requests()) starts.push_back(request.first_byte);
    return starts;
  }

  TempFolder folder;
  MockHub hub;
  hub::HubSettings settings{.endpoint = hub.server.url(), .cache_folder = folder.path() / "hub", .retry_delay_ms = 0};
  fs::path repo = settings.cache_folder / "models--owner--repo";
  std::ostringstream out;
};

void set_variables(const std::map<std::string, std::string>& values) {
  for (const auto& [name, value] : values) setenv(name.c_str(), value.c_str(), 1);
}

}  // namespace

TEST_CASE("a spec is owner/repo with an optional quant") {
  CHECK(hub::parse_spec("Owner_1/repo-3.5:UD-Q4_K_XL").repo == "Owner_1/repo-3.5");
  CHECK(hub::parse_spec("o/r:UD-Q4_K_XL").quant == "UD-Q4_K_XL");
  CHECK(hub::parse_spec("o/r:latest").quant.empty());
  for (const char* bad : {"", "repo", "/r", "o/", "a/b/c", "../r", "o/..", "o/.", "a--b/c", "o/r?x", "o/r x"}) {
    CHECK_THROWS_WITH(hub::parse_spec(bad), ContainsSubstring("owner/repo"));
  }
}

TEST_CASE("the GGUF file is chosen by its quant") {
  const Names paths{"README.md",
                    "mmproj-F16.gguf",
                    "mtp-Q8_0.gguf",
                    "imatrix.gguf",
                    "m-BF16.gguf",
                    "m-IQ4_XS.gguf",
                    "m-UD-Q4_K_M.gguf",
                    "m-q4_k_m.gguf",
                    "m-MTP.Q8_0.gguf",
                    "Q6_K/m-00002-of-00002.gguf",
                    "Q6_K/m-00001-of-00002.gguf"};
  CHECK(hub::select_gguf(paths, "") == Names{"m-q4_k_m.gguf"});
  CHECK(hub::select_gguf(paths, "ud-q4_k_m") == Names{"m-UD-Q4_K_M.gguf"});
  CHECK(hub::select_gguf(paths, "Q8_0") == Names{"m-MTP.Q8_0.gguf"});
  CHECK(hub::select_gguf(paths, "m-BF16.gguf") == Names{"m-BF16.gguf"});
  CHECK(hub::select_gguf(paths, "q6_k") == Names{"Q6_K/m-00001-of-00002.gguf", "Q6_K/m-00002-of-00002.gguf"});
  for (const char* absent : {"F16", "Q4_K", "Q4_XS"}) {
    CHECK_THROWS_WITH(hub::select_gguf(paths, absent), ContainsSubstring("m-BF16.gguf, m-IQ4_XS.gguf"));
  }
  CHECK(hub::select_gguf({"a-F16.gguf", "a-Q8_0.gguf"}, "") == Names{"a-Q8_0.gguf"});
  const Names drafts{"a-Q8_0.gguf", "dspark-a-Q8_0.gguf", "MTP/mtp-a-F16.gguf", "MTP/mtp-a-Q8_0.gguf"};
  CHECK(hub::select_gguf(drafts, "", {"mtp-", "dspark-"}) == Names{"MTP/mtp-a-Q8_0.gguf"});
  CHECK(hub::select_gguf(drafts, "", {"dflash-", "dspark-"}) == Names{"dspark-a-Q8_0.gguf"});
  CHECK(hub::select_gguf({"a-DSpark-Q8_0.gguf"}, "", {"dspark-"}) == Names{"a-DSpark-Q8_0.gguf"});
  CHECK(hub::select_gguf({"imatrix.gguf", "model.gguf"}, "") == Names{"model.gguf"});
  CHECK(hub::select_gguf({"mmproj.gguf", "model.safetensors"}, "").empty());
}

TEST_CASE_METHOD(HubFixture, "a download lands in huggingface_hub's layout, once") {
  hub.files = {{"a.gguf", "a"},
               {"b.gguf", "b"},
               {"Q8_0/m #1-00001-of-00002.gguf", "one"},
               {"Q8_0/m #1-00002-of-00002.gguf", "two"},
               {"z.gguf", "z"}};
  const fs::path path = fetch();
  CHECK(path == repo / "snapshots" / hub.commit / "Q8_0/m #1-00001-of-00002.gguf");
  CHECK(fs::read_symlink(path) == "../../../blobs/" + sha256("one"));
  CHECK(read_file(path.parent_path() / "m #1-00002-of-00002.gguf") == "two");
  CHECK(read_file(repo / "refs/main") == hub.commit);
  CHECK(download_starts().size() == 2);

  CHECK(fetch() == path);
  hub.commit = std::string(40, 'b');
  CHECK(read_file(fetch()) == "one");
  CHECK(read_file(repo / "refs/main") == hub.commit);
  CHECK(download_starts().empty());
}

TEST_CASE_METHOD(HubFixture, "a mirror need not list files by commit") {
  hub.lists_only_branches = true;
  hub.files = {{"a.gguf", "a"}, {"b.gguf", "b"}, {kModel, kWeights}};
  const fs::path path = fetch();
  CHECK(path == repo / "snapshots" / hub.commit / kModel);
  CHECK(read_file(path) == kWeights);
  CHECK_THROWS_WITH(fetch("owner/absent"), ContainsSubstring("check the repository's name"));
}

TEST_CASE_METHOD(HubFixture, "of a safetensors repository, only what is needed is fetched") {
  hub.files = {{"config.json", kConfig},
               {"tokenizer.json", "{}"},
               {"additional_chat_templates/tool_use.jinja", "tools"},
               {"model.safetensors.index.json", R"({"weight_map": {"x": "1.safetensors", "y": "2.safetensors"}})"},
               {"1.safetensors", "one"},
               {"2.safetensors", "two"},
               {"consolidated.safetensors", "both"}};
  SECTION("a supported model") {
    const fs::path path = fetch();
    CHECK(read_file(path / "2.safetensors") == "two");
    CHECK(read_file(path / "tokenizer.json") == "{}");
    CHECK(read_file(path / "additional_chat_templates/tool_use.jinja") == "tools");
    CHECK(download_starts().size() == 3);
    settings.offline = true;
    CHECK(fetch() == path);
    fs::remove(repo / "blobs" / sha256("two"));
    CHECK_THROWS_WITH(fetch(), ContainsSubstring("no complete copy"));
  }
  SECTION("an unsupported one") {
    hub.files["config.json"] = R"({"model_type": "gpt2"})";
    CHECK_THROWS_WITH(fetch(), ContainsSubstring("model_type 'gpt2'"));
    CHECK(download_starts().empty());
  }
}

TEST_CASE_METHOD(HubFixture, "a download resumes") {
  std::vector<uint64_t> expected_starts;
  SECTION("for as long as each connection brings something") {
    hub.edit_download = [](MockReply& reply) { reply.sent_bytes = 2; };
    expected_starts = {0, 2, 4, 6, 8};
  }
  SECTION("from what an earlier run left") {
    leave_partial_file("0123");
    expected_starts = {4};
  }
  SECTION("from the start if the server ignores the range") {
    leave_partial_file("0123");
    hub.honours_ranges = false;
    expected_starts = {4};
  }
  SECTION("from the start if what was left is damaged") {
    leave_partial_file("xxxx");
    expected_starts = {4, 0};
  }
  SECTION("from the start if what was left is too long") {
    leave_partial_file(std::string(20, 'x'));
    expected_starts = {0};
  }
  SECTION("not at all if everything had arrived") { leave_partial_file(kWeights); }
  CHECK(read_file(fetch()) == kWeights);
  CHECK(download_starts() == expected_starts);
}

TEST_CASE_METHOD(HubFixture, "a bad download never becomes a model") {
  const std::vector<std::pair<MockReply, std::string>> cases{{{200, "0123456780"}, "wrong hash"},
                                                             {{200, "01234567890"}, "more of m-Q4_K_M.gguf"},
                                                             {{200, "012"}, "only part of"},
                                                             {{503}, "HTTP 503"},
                                                             {{403}, "set HF_TOKEN"}};
  for (const auto& entry : cases) {
    hub.edit_download = [&](MockReply& reply) { reply = entry.first; };
    CHECK_THROWS_WITH(fetch(), ContainsSubstring(entry.second));
    CHECK_FALSE(fs::exists(repo / "blobs" / sha256(kWeights)));
    CHECK_FALSE(fs::exists(repo / "snapshots"));
  }
}

TEST_CASE_METHOD(HubFixture, "the token goes to the endpoint and nowhere else") {
  settings.token = "secret";
  hub.files.insert({{"a.txt", "a"}, {"b.txt", "b"}});
  fetch();
  CHECK_THROWS(fetch("owner/renamed"));  // only its first request is redirected, and both listings fail
  const std::vector<MockRequest> to_hub = hub.server.take_requests();
  CHECK(to_hub.size() == 8);
  for (const MockRequest& request : to_hub) CHECK(request.authorization == "Bearer secret");
  const std::vector<MockRequest> elsewhere = hub.file_server.take_requests();
  REQUIRE(elsewhere.size() == 1);
  CHECK(elsewhere[0].authorization.empty());
}

TEST_CASE_METHOD(HubFixture, "names from the hub cannot leave the cache") {
  SECTION("paths") {
    hub.files = {{"../../../../m.gguf", "x"}, {(folder.path() / "m.gguf").string(), "x"}};
    CHECK_THROWS_WITH(fetch(), ContainsSubstring("holds neither"));
  }
  SECTION("the commit") {
    hub.commit = "../../../" + std::string(31, 'a');
    CHECK_THROWS_WITH(fetch(), ContainsSubstring("not what a Hugging Face hub sends"));
  }
  SECTION("hashes") {
    hub.edit_api_reply = [](MockReply& reply) {
      if (const size_t at = reply.body.find(sha256(kWeights)); at != std::string::npos)
        reply.body.replace(at, 9, "../../../");
    };
    CHECK_THROWS_WITH(fetch(), ContainsSubstring("no hash"));
  }
  CHECK(fs::is_empty(folder.path()));
}

TEST_CASE_METHOD(HubFixture, "the cache serves when the hub does not") {
  hub.files["m-Q8_0.gguf"] = "eight";
  CHECK_THROWS_WITH(fetch("owner/absent"), ContainsSubstring("cannot fetch 'owner/absent': the hub answered HTTP 404"));
  const fs::path older = fetch("owner/repo:Q8_0");
  hub.commit = std::string(40, 'b');
  const fs::path newer = fetch();
  hub.server.take_requests();

  SECTION("by choice") { settings.offline = true; }
  SECTION("in an outage") {
    hub.edit_api_reply = [](MockReply& reply) { reply = {502}; };
  }
  SECTION("on a broken connection") {
    hub.edit_api_reply = [](MockReply& reply) { reply.sent_bytes = 1; };
  }
  SECTION("behind a login page") {
    hub.edit_api_reply = [](MockReply& reply) { reply = {200, "<html>"}; };
  }
  CHECK(fetch() == newer);
  CHECK(fetch("owner/repo:q8_0") == older);
  CHECK_THROWS_AS(fetch("owner/repo:F16"), hub::HubError);
  CHECK(hub.server.take_requests().empty() == settings.offline);
  CHECK((out.str().find("using the cached copy") == std::string::npos) == settings.offline);
}

TEST_CASE_METHOD(HubFixture, "a cache that cannot be written is named") {
  folder.write("hub", "a file in the way");
  CHECK_THROWS_WITH(fetch(), ContainsSubstring("cannot write " + settings.cache_folder.string()));
}

TEST_CASE_METHOD(HubFixture, "two fetches at once download once") {
  auto other = std::async(std::launch::async, [&] {
    std::ostringstream other_out;
    return hub::fetch_model("owner/repo", settings, other_out);
  });
  CHECK(read_file(fetch()) == kWeights);
  CHECK(read_file(other.get()) == kWeights);
  CHECK(download_starts().size() == 1);
}

TEST_CASE_METHOD(HubFixture, "progress is a bar on a terminal and plain lines elsewhere") {
  settings.draw_progress_bar = GENERATE(false, true);
  hub.files[kModel].resize(12'000'000);
  fetch();
  CHECK(out.str().starts_with("downloading m-Q4_K_M.gguf (12.0 MB)\n"));
  CHECK_THAT(out.str(), ContainsSubstring(settings.draw_progress_bar ? "####] 100%  12.0 MB" : "\n 5"));
  CHECK((out.str().find_first_of("\r\x1b") != std::string::npos) == settings.draw_progress_bar);
  CHECK(out.str().ends_with("\n"));
}

TEST_CASE("settings follow huggingface_hub's variables") {
  const TempFolder home;
  for (const char* name : {"XDG_CACHE_HOME", "HF_HOME", "HF_HUB_CACHE", "HUGGINGFACE_HUB_CACHE", "HF_TOKEN",
                           "HUGGING_FACE_HUB_TOKEN", "HF_TOKEN_PATH", "HF_HUB_DISABLE_IMPLICIT_TOKEN"}) {
    unsetenv(name);
  }
  set_variables({{"HOME", home.path()}});
  CHECK(hub::settings_from_environment().cache_folder == home.path() / ".cache/huggingface/hub");
  set_variables({{"XDG_CACHE_HOME", "/xdg"}});
  CHECK(hub::settings_from_environment().cache_folder == "/xdg/huggingface/hub");
  set_variables({{"HF_HOME", "~/hf"}});
  home.write("hf/token", "\xEF\xBB\xBFhf_saved\r\n");
  CHECK(hub::settings_from_environment().cache_folder == home.path() / "hf/hub");
  CHECK(hub::settings_from_environment().token == "hf_saved");

  set_variables({{"HF_HUB_CACHE", "/models"},
                 {"HF_TOKEN", "hf_set\n"},
                 {"HF_ENDPOINT", "http://mirror.invalid/"},
                 {"HF_HUB_OFFLINE", "True"},
                 {"HF_HUB_ETAG_TIMEOUT", "1500000000"},
                 {"HF_HUB_DOWNLOAD_TIMEOUT", "7"}});
  const hub::HubSettings settings = hub::settings_from_environment();
  CHECK(settings.cache_folder == "/models");
  CHECK(settings.token == "hf_set");
  CHECK(settings.endpoint == "http://mirror.invalid");
  CHECK(settings.offline);
  CHECK(settings.listing_timeout_s == 86400);
  CHECK(settings.download_timeout_s == 7);

  set_variables({{"HF_HUB_DOWNLOAD_TIMEOUT", "soon"}});
  CHECK_THROWS_WITH(hub::settings_from_environment(), ContainsSubstring("HF_HUB_DOWNLOAD_TIMEOUT"));
  set_variables({{"HF_TOKEN", "hf_a\r\nHeader: b"}});
  CHECK_THROWS_WITH(hub::settings_from_environment(), ContainsSubstring("special character"));
}

}  // namespace outrider::test
