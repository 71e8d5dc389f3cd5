#include <iostream>
#include <iterator>
#include <limits>
#include <sstream>

#include "config/server_flags.h"
#include "tests/catch.h"

namespace outrider::config {
namespace {

struct Parsed {
  explicit Parsed(const std::string& line) {
    std::istringstream words(line);
    std::ostringstream errors;
    std::streambuf* const terminal = std::cerr.rdbuf(errors.rdbuf());
    status = parse_serve_flags({std::istream_iterator<std::string>(words), {}}, engine, server);
    std::cerr.rdbuf(terminal);
    error = errors.str();
  }

  EngineSettings engine;
  ServerSettings server;
  std::optional<int> status;
  std::string error;
};

TEST_CASE("the defaults are loopback, port 8080 and an automatic engine") {
  const Parsed parsed("");
  CHECK_FALSE(parsed.status);
  CHECK(parsed.server.host == "127.0.0.1");
  CHECK(parsed.server.port == 8080);
  CHECK_FALSE(parsed.engine.num_gpu_layers);
}

TEST_CASE("short and long spellings mean the same") {
  const Parsed parsed(GENERATE(as<std::string>(), "-m a -hf b/c -ngl 9 -c 100 -np 2 -t 3 -b 40 -ub=20 -fa -a x,y",
                               "--model a --hf-repo b/c --n-gpu-layers 9 --ctx-size=100 --parallel 2 --threads 3 "
                               "--batch-size 40 --ubatch-size 20 --flash-attn on --alias x --alias y"));
  REQUIRE(parsed.error.empty());
  CHECK(parsed.engine.model_path == "a");
  CHECK(parsed.engine.hub_model == "b/c");
  CHECK(parsed.engine.num_gpu_layers == 9);
  CHECK(parsed.engine.context_tokens == 100);
  CHECK(parsed.engine.max_sequences == 2);
  CHECK(parsed.engine.num_threads == 3);
  CHECK(parsed.engine.batch_tokens == 40);
  CHECK(parsed.engine.micro_batch_tokens == 20);
  CHECK(parsed.server.aliases == std::vector<std::string>{"x", "y"});
}

TEST_CASE("values have llama-server's meanings") {
  CHECK(Parsed("-ngl 0").engine.num_gpu_layers == 0);
  CHECK(Parsed("-ngl ALL").engine.num_gpu_layers == std::numeric_limits<int>::max());
  CHECK(Parsed("-c 1 -c 010").engine.context_tokens == 10);
  CHECK(Parsed("--api-key -np").server.api_keys == std::vector<std::string>{"-np"});
  const Parsed automatic(GENERATE(as<std::string>(), "-ngl 5 -ngl auto -fa", "-fa off -ngl -1 -np -1 -t -1"));
  CHECK_FALSE(automatic.status);
  CHECK_FALSE(automatic.engine.num_gpu_layers);
  CHECK(automatic.engine.max_sequences == 0);
}

TEST_CASE("drafting's flags have their old and new spellings") {
  const Parsed parsed(GENERATE(
      as<std::string>(), "-md a -hfd b/c -ngld 9 --spec-draft-n-max 7 --spec-draft-n-min 2 --spec-draft-p-min 0.5",
      "--model-draft a --spec-draft-hf b/c --gpu-layers-draft 9 --draft-max 7 --draft-min 2 --draft-p-min=.5"));
  REQUIRE(parsed.error.empty());
  const DraftSettings& draft = parsed.engine.draft;
  CHECK(draft.model_path == "a");
  CHECK(draft.hub_model == "b/c");
  CHECK(draft.num_gpu_layers == 9);
  CHECK(draft.max_length() == 7);
  CHECK(draft.n_min == 2);
  CHECK(draft.p_min == 0.5F);
  CHECK(parsed.engine.model_path.empty());
}

TEST_CASE("the longest draft depends on the policy, and drafting can be turned off") {
  CHECK(Parsed("").engine.draft.max_length() == 15);
  CHECK(Parsed("--spec-policy FIXED").engine.draft.max_length() == 3);
  CHECK(Parsed("--spec-draft-n-max 64").engine.draft.max_length() == 15);
  CHECK(Parsed("--spec-type ngram-mod,draft-mtp").engine.draft.types ==
        std::vector{DraftType::kNgram, DraftType::kMtp});
  CHECK(Parsed("--spec-draft-sampling greedy").engine.draft.sampling == DraftSampling::kGreedy);
  CHECK_FALSE(Parsed("--spec-type draft-dspark").engine.draft.is_off());
  CHECK(Parsed("--spec-type draft-mtp,none").engine.draft.is_off());
  CHECK(Parsed("--spec-draft-n-max 0").engine.draft.is_off());
}

TEST_CASE("an error names the flag as it is typed") {
  const auto [line, cause] = GENERATE(table<std::string, std::string>({
      {"-np many", " -np takes a whole number"},
      {"-c -5", " -c takes"},
      {"-c 4k", " -c takes"},
      {"-c 99999999999", " -c takes"},
      {"-ngl some", " -ngl"},
      {"-ngl", " -ngl needs a value"},
      {"--port 65536", "--port takes"},
      {"-fa maybe", " -fa takes"},
      {"-ctk q8_0", "-ctk is not supported"},
      {"--api-key ,", "--api-key"},
      {"-ngld some", " -ngld"},
      {"--spec-type draft-eagle3", "--spec-type takes one of none, draft-mtp"},
      {"--spec-policy best", "--spec-policy takes one of adaptive, fixed"},
      {"--spec-draft-p-min nan", "--spec-draft-p-min takes a number from 0 to 1"},
      {"--spec-draft-n-max -1", "--spec-draft-n-max takes"},
      {"stray", "stray"},
  }));
  const Parsed parsed(line);
  CHECK(parsed.status == 2);
  CHECK_THAT(parsed.error, ContainsSubstring(cause));
}

TEST_CASE("an empty key does not leave the server open") {
  EngineSettings engine;
  ServerSettings server;
  CHECK(parse_serve_flags({"--api-key", ""}, engine, server) == 2);
}

}  // namespace
}  // namespace outrider::config
