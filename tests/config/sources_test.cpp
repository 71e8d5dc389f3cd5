// The environment and --config.
#include <random>

#include "tests/catch.h"
#include "tests/config/parsed.h"
#include "tests/temp_folder.h"

namespace outrider::config {
namespace {

Parsed from_file(const std::string& text) {
  return Parsed("--config d/a.conf", {{"HOME", "/h"}}, {{"d/a.conf", text}});
}

TEST_CASE("variables alone describe a server") {
  const Parsed parsed("", {{"LLAMA_ARG_MODEL", "a"},
                           {"LLAMA_ARG_N_GPU_LAYERS", "all"},
                           {"LLAMA_ARG_ENDPOINT_METRICS", "1"},
                           {"LLAMA_ARG_EMBEDDINGS", "0"},
                           {"LLAMA_ARG_CPU_MOE", "false"},
                           {"LLAMA_ARG_THINK_BUDGET", "7"},
                           {"LLAMA_ARG_DRAFT_MAX", "2"},
                           {"LLAMA_ARG_SPEC_DRAFT_N_MAX", "5"},
                           {"LLAMA_API_KEY", "k1,k2"},
                           {"OUTRIDER_ARG_MAX_QUEUE", "9"},
                           {"OUTRIDER_PORT", "tcp://10.0.0.1:8080"}});  // as Kubernetes sets it for a Service
  REQUIRE(parsed.error.empty());
  CHECK(parsed.engine.model_path == "a");
  CHECK(parsed.engine.num_gpu_layers == kMaxCount);
  CHECK(parsed.server.metrics);
  CHECK(parsed.engine.num_cpu_expert_layers == 0);
  CHECK(parsed.server.chat.reasoning_budget_tokens == 7);
  CHECK(parsed.engine.draft.n_max == 5);
  CHECK(parsed.server.api_keys == Words{"k1", "k2"});
  CHECK(parsed.engine.max_queued == 9);
  CHECK(parsed.server.notes.empty());
}

TEST_CASE("a NO_ variable turns its switch off, whatever its value") {
  CHECK_FALSE(Parsed("", {{"LLAMA_ARG_NO_UI", "0"}, {"LLAMA_ARG_UI", "1"}}).server.web_page);
  CHECK_FALSE(Parsed("", {{"LLAMA_ARG_NO_WEBUI", ""}}).server.web_page);
  CHECK(Parsed("--ui", {{"LLAMA_ARG_NO_UI", "1"}}).server.web_page);
}

TEST_CASE("a variable is named when it is bad, empty or unknown") {
  CHECK(Parsed("", {{"LLAMA_ARG_PORT", "x"}}).error.starts_with("LLAMA_ARG_PORT takes"));
  CHECK(Parsed("", {{"LLAMA_ARG_MMPROJ", "x"}}).error.starts_with("LLAMA_ARG_MMPROJ is not supported"));
  CHECK(Parsed("", {{"LLAMA_API_KEY", ""}}).server.notes == Words{"LLAMA_API_KEY is ignored: it is empty"});
  CHECK(Parsed("", {{"LLAMA_ARG_CTX_SIZ", "5"}}).server.notes ==
        Words{"LLAMA_ARG_CTX_SIZ is ignored: no setting has that name; did you mean LLAMA_ARG_CTX_SIZE?"});
}

TEST_CASE("flags beat variables, which beat the file; keys add up") {
  const Texts files{{"f", "c = 1\nnp = 1\nt = 1\napi-key = a\nmetrics\nmodel = m\nctk = q8_0\ncpu-moe"}};
  const Parsed parsed("-c 3 --api-key c -hf o/r -ctk f16 -ncmoe 2",
                      {{"OUTRIDER_ARG_CONFIG", "f"},
                       {"LLAMA_ARG_CTX_SIZE", "2"},
                       {"LLAMA_ARG_N_PARALLEL", "2"},
                       {"LLAMA_API_KEY", "b"},
                       {"LLAMA_ARG_ENDPOINT_METRICS", "off"}},
                      files);
  REQUIRE(parsed.error.empty());
  CHECK(parsed.engine.context_tokens == 3);
  CHECK(parsed.engine.max_sequences == 2);
  CHECK(parsed.engine.num_threads == 1);
  CHECK(parsed.server.api_keys == Words{"a", "b", "c"});
  CHECK_FALSE(parsed.server.metrics);
  CHECK(parsed.engine.model_path.empty());
  CHECK(parsed.engine.num_cpu_expert_layers == 2);
  CHECK(Parsed("-c 3 --config f -ctk f16", {}, files).engine.context_tokens == 3);
}

TEST_CASE("a file reads the same however it was saved") {
  const Parsed parsed = from_file(GENERATE(
      as<std::string>(), "version = 1\nctx-size = 64\nalias = A b\nmetrics = on\nwebui = off\n",
      "\xEF\xBB\xBFversion = 1\r\nctx-size = 64\r\nalias = A b\r\nmetrics = on\r\nwebui = off",
      "ctx-size = 64\ralias = A b\rmetrics = on\rwebui = off\r",
      "c\u00a0=\u00a064\nalias =\u00a0A b\u00a0\nmetrics\nno-ui",
      "Version=1\nCTX_SIZE=64\nAlias=A b\nMETRICS=True\nNo-WebUI=YES",
      "# a\n[*] ; b\n\n\tc\t=\t64  # c\n; d\n  a = \"A b\" # e\nmetrics # f\nno-ui\n",
      "--ctx-size = '64'\n-a = 'A b'\n--metrics\n--no-webui\n",
      "export LLAMA_ARG_CTX_SIZE=64\nLLAMA_ARG_ALIAS=\"A b\"\nllama_arg_endpoint_metrics=1\nLLAMA_ARG_NO_UI=1"));
  REQUIRE(parsed.error.empty());
  CHECK(parsed.engine.context_tokens == 64);
  CHECK(parsed.server.aliases == Words{"A b"});
  CHECK(parsed.server.metrics);
  CHECK_FALSE(parsed.server.web_page);
}

TEST_CASE("a file's values keep what is not a comment, and its paths start from its folder") {
  const Parsed parsed = from_file(R"(api-key = a#b;c==
api-key = "d #\"e"
api-key = "f","g"
chat-template-kwargs = {"a": "\" #1"} # b
ot = "blk\.0\..*exps=CPU"
model = m.gguf
model-draft = ~/d.gguf
log-file = /l)");
  REQUIRE(parsed.error.empty());
  CHECK(parsed.server.api_keys == Words{"a#b;c==", "d #\"e", "f", "g"});
  CHECK(parsed.server.chat.template_variables == R"({"a":"\" #1"})");
  CHECK(parsed.engine.num_cpu_expert_layers == 1);
  CHECK(parsed.engine.model_path == "d/m.gguf");
  CHECK(parsed.engine.draft.model_path == "/h/d.gguf");
  CHECK(parsed.server.log.file == "/l");
}

TEST_CASE("an error in a file names the file and the line, and shows no secret") {
  const auto [line, cause] = GENERATE(table<std::string, std::string>({
      {"port = many", "port takes a whole number"},
      {"paralel = 2", "unknown setting \"paralel\"; did you mean parallel?"},
      {"apikee = s3cret", "unknown setting \"apikee\"; did you mean api-key?"},
      {"s3cret", "expected NAME = VALUE"},
      {"s3cret==", "expected NAME = VALUE"},
      {"api-key:s3cret=a", "api-key needs \"=\""},
      {"api-key s3cret", "api-key needs \"=\""},
      {"api-key = 's3cret", "api-key has a quote that is not closed"},
      {"api-key = # none", "api-key was given an empty value"},
      {"metrics = maybe", "metrics takes on or off"},
      {"ts = 1,1", "ts is not supported with several GPUs"},
      {"mmproj = a", "mmproj is not supported"},
      {"config = b.conf", "config belongs on the command line"},
      {"version = 2", "version 2 needs a newer Outrider"},
      {"[other]", "a file describes one server"},
  }));
  const std::string error = from_file("# first\r\n\r\n" + line + "\r\nc = 5\r\n").error;
  CHECK_THAT(error, ContainsSubstring("d/a.conf:3: " + cause));
  CHECK_THAT(error, !ContainsSubstring("s3cret"));
}

TEST_CASE("a file that is absent or in UTF-16 is refused") {
  CHECK(Parsed("--config b").error == "--config cannot read \"b\": no such file");
  CHECK_THAT(from_file(std::string("\xFF\xFE"
                                   "c\0=\0",
                                   6))
                 .error,
             ContainsSubstring("not saved as UTF-8"));
}

TEST_CASE("the example is valid, with its commented settings too") {
  std::string text = test::read_file(OUTRIDER_EXAMPLE_CONFIG);
  CHECK(parse_config_text(text).engine.max_sequences == 8);
  for (const std::string name : {"model", "n-gpu-layers", "memory-limit", "api-key-file"}) {
    text.erase(text.find("# " + name + " ="), 2);
  }
  CHECK(parse_config_text(text).engine.memory.limits.at(0).pool == "cuda:0");
}

TEST_CASE("any value of any flag is taken, or refused with a usage error") {
  const Words pieces{"",  "-1", "0", "7", "2147483647", "1e39", ".",  ",",   "=",
                     ":", "\"", "'", " ", "G",          "cuda", "{}", "\xFF"};
  ServeSettings unused;
  FlagSet flags("", "");
  add_serve_flags(flags, unused.engine, unused.server);
  std::mt19937 random(1);
  int num_refused = 0;
  for (const Flag& flag : flags.flags()) {
    const std::string name(flag.names.substr(0, flag.names.find(' ')));
    const std::string line = name + "=" + pieces[random() % pieces.size()] + pieces[random() % pieces.size()];
    CAPTURE(line);
    try {
      parse_config_text(line);
    } catch (const UsageError& error) {
      CHECK_THAT(error.what(), ContainsSubstring(name));
      ++num_refused;
    }
  }
  CHECK(num_refused > 50);
}

}  // namespace
}  // namespace outrider::config
