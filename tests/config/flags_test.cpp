#include <limits>

#include "tests/catch.h"
#include "tests/config/parsed.h"

namespace outrider::config {
namespace {

TEST_CASE("the defaults are loopback, port 8080 and an automatic engine") {
  const Parsed parsed("");
  CHECK(parsed.error.empty());
  CHECK(parsed.server.host == "127.0.0.1");
  CHECK(parsed.server.port == 8080);
  CHECK_FALSE(parsed.engine.num_gpu_layers);
}

TEST_CASE("cache types and RoPE are read, and llama-server's defaults leave the model's") {
  const ModelSettings given =
      Parsed("-ctk Q8_0 --rope-scaling YaRN --rope-freq-scale 0.25 --rope-freq-base 5e5 --yarn-orig-ctx 4096",
             {{"LLAMA_ARG_CACHE_TYPE_V", "q4_0"}, {"LLAMA_ARG_ROPE_SCALE", "8"}})
          .engine.model;
  CHECK(given.key_type == CacheType::kQ8_0);
  CHECK(given.value_type == CacheType::kQ4_0);
  CHECK(given.rope.scaling == "yarn");
  CHECK(given.rope.factor == 4);
  CHECK(given.rope.base == 5e5);
  CHECK(given.rope.original_context_tokens == 4096);

  const Parsed parsed(
      "-ctk '' --rope-freq-base 0 --rope-freq-scale 0 --yarn-orig-ctx 0 --yarn-ext-factor -1 --yarn-attn-factor -1 "
      "--yarn-beta-fast -1 --yarn-beta-slow -1.0");
  REQUIRE(parsed.error.empty());
  const RopeSettings& rope = parsed.engine.model.rope;
  CHECK_FALSE((rope.base || rope.factor || rope.original_context_tokens || rope.extrapolation_factor ||
               rope.attention_factor || rope.beta_fast || rope.beta_slow));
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
  CHECK(automatic.error.empty());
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

TEST_CASE("lists of drafters add up, and a minimum past the longest draft means that length") {
  CHECK(Parsed("--spec-type draft-mtp --spec-default").engine.draft.types ==
        std::vector{DraftType::kMtp, DraftType::kNgram});
  CHECK(Parsed("--spec-type none --spec-type draft-mtp").engine.draft.types == std::vector{DraftType::kMtp});
  CHECK(Parsed("--spec-type draft-mtp --spec-type none").engine.draft.is_off());
  CHECK(Parsed("--draft-min 48").engine.draft.n_min == 15);
}

TEST_CASE("underscores, a second dash and an equals sign are all understood") {
  const Parsed parsed("--ctx_size 7 --ngl 3 --no_webui --metrics=false --chat_template_kwargs={\"a_b\":1} --");
  REQUIRE(parsed.error.empty());
  CHECK(parsed.engine.context_tokens == 7);
  CHECK(parsed.engine.num_gpu_layers == 3);
  CHECK_FALSE(parsed.server.web_page);
  CHECK_FALSE(parsed.server.metrics);
  CHECK(parsed.server.chat.template_variables == R"({"a_b":1})");
}

TEST_CASE("--threads-http is held to its limit") {
  CHECK(Parsed("--threads-http 1024").server.num_http_threads == 1024);
  CHECK(Parsed("--threads-http 5000").server.num_http_threads == 1024);
}

TEST_CASE("the server's flags reach their fields") {
  const Parsed parsed(
      "--host /run/a.sock --api-key 'k1, \"k,2\"' --api-key-file f --api-key-file g --api-prefix llm/ -to 30 "
      "--ssl-cert-file c --ssl-key-file k --cors-origins HTTPS://A.example/,* --idle-timeout 5 --drain-timeout 0 "
      "--stall-timeout 9 --max-connections 11 --max-body-size 2M --threads-http 3 --log-format json -lv 2 --log-file "
      "l");
  REQUIRE(parsed.error.empty());
  const ServerSettings& server = parsed.server;
  CHECK(server.host == "/run/a.sock");
  CHECK(server.api_keys == Words{"k1", "k,2"});
  CHECK(server.api_key_files == std::vector<std::filesystem::path>{"f", "g"});
  CHECK(server.api_prefix == "/llm");
  CHECK(server.tls_certificate_file == "c");
  CHECK(server.tls_key_file == "k");
  CHECK(server.cors_origins == Words{"https://a.example", "*"});
  CHECK(std::vector{server.transfer_seconds, server.idle_seconds, server.drain_seconds, server.stall_seconds,
                    server.max_connections, server.num_http_threads} == std::vector{30, 5, 0, 9, 11, 3});
  CHECK(server.max_body_bytes == 2 * kMebibyte);
  CHECK(server.log.format == LogFormat::kJson);
  CHECK(server.log.level == LogLevel::kWarning);
  CHECK(server.log.file == "l");
  CHECK(server.notes.empty());
  CHECK(Parsed("--api-prefix /").server.api_prefix.empty());
  CHECK(Parsed("--cors-origins localhost").server.cors_origins.empty());
  CHECK(Parsed("--log-disable -v").server.log.level == LogLevel::kDebug);
  CHECK(Parsed("-v --log-disable").server.log.level == LogLevel::kOff);
  CHECK(Parsed("--log-jsonl").server.log.format == LogFormat::kJson);
}

TEST_CASE("the chat flags reach their fields") {
  const Parsed parsed(
      "--chat-template-file t --chat-template-kwargs '{\"a\": 1, \"b\": 2}' --chat-template-kwargs {\"a\":[]} -rea off "
      "--reasoning-effort High --reasoning-budget 0 --reasoning-format none --no-prefill-assistant",
      {}, {{"t", "\xEF\xBB\xBF{{ a }}\r\n"}});
  REQUIRE(parsed.error.empty());
  const ChatSettings& chat = parsed.server.chat;
  CHECK(chat.template_source == "{{ a }}\n");
  CHECK(chat.template_variables == R"({"a":[],"b":2})");
  CHECK(chat.reasoning == false);
  CHECK(chat.reasoning_effort == "high");
  CHECK(chat.reasoning_budget_tokens == 0);
  CHECK_FALSE(chat.extracts_reasoning);
  CHECK_FALSE(chat.continues_last_message);
  CHECK_FALSE(Parsed("-rea on -rea auto").server.chat.reasoning.has_value());
  CHECK_THAT(Parsed("--no-reasoning-preserve").server.chat.template_variables,
             ContainsSubstring(R"("preserve_thinking":false)"));
}

TEST_CASE("the defaults of requests reach their fields") {
  const RequestDefaults defaults =
      Parsed(
          "--temp 0.6 --top-k 20 --top-p .9 --min-p 0.00 --repeat-penalty 1.25 --frequency-penalty -0.5 "
          "--presence-penalty 1.5 --repeat-last-n 8 -s 18446744073709551614 -n 99 --no-cache-prompt")
          .server.defaults;
  CHECK(std::vector{defaults.temperature, defaults.top_p, defaults.min_p, defaults.repeat_penalty,
                    defaults.frequency_penalty, defaults.presence_penalty} ==
        std::vector<std::optional<float>>{0.6F, 0.9F, 0.0F, 1.25F, -0.5F, 1.5F});
  CHECK(defaults.top_k == 20);
  CHECK(defaults.penalty_window_tokens == 8);
  CHECK(defaults.seed == UINT64_MAX - 1);
  CHECK(defaults.max_new_tokens == 99);
  CHECK_FALSE(defaults.cache_prompt);
  CHECK_FALSE(Parsed("-s 1 -s -1").server.defaults.seed.has_value());
  CHECK_FALSE(Parsed("-s 4294967295").server.defaults.seed.has_value());
  CHECK(Parsed("-n -2").server.defaults.max_new_tokens == -1);
}

TEST_CASE("a sampler that a list leaves out is off") {
  const Parsed parsed(GENERATE(as<std::string>(), "--samplers top_k;min-p;temp;dry;typ_p;xtc --top-p 0.5 --top-k 7",
                               "--top-k 7 --top-p 0.5 --sampling-seq dkmtx"));
  REQUIRE(parsed.error.empty());
  CHECK(parsed.server.defaults.top_p == 1);
  CHECK(parsed.server.defaults.penalty_window_tokens == 0);
  CHECK(parsed.server.defaults.top_k == 7);
  CHECK_FALSE(parsed.server.defaults.temperature.has_value());
}

TEST_CASE("a download is named by its file, or by a preset") {
  CHECK(Parsed("-hff a-Q4_0.gguf -hf b/c:Q8_0").engine.hub_model == "b/c:a-Q4_0.gguf");
  const Parsed preset("--fim-qwen-3b-default --port 9");
  CHECK(preset.engine.hub_model == "ggml-org/Qwen2.5-Coder-3B-Q8_0-GGUF");
  CHECK(preset.server.port == 9);
  const Parsed gpt_oss("--gpt-oss-20b-default --temp 0.5");
  CHECK(gpt_oss.engine.hub_model == "ggml-org/gpt-oss-20b-GGUF:MXFP4");
  CHECK(gpt_oss.server.port == 8013);
  CHECK(gpt_oss.server.defaults.temperature == 0.5F);
  CHECK(gpt_oss.server.defaults.top_k == 0);
}

TEST_CASE("a flag without effect leaves one note") {
  const std::string line =
      GENERATE(as<std::string>(), "--mlock --mlock", "--no-mmap", "-fa on", "--jinja", "-kvu", "--cache-reuse 256",
               "--cache-ram 0", "--reasoning-format deepseek-legacy", "--control-vector-layer-range 1 2",
               "--log-colors", "-ctkd q8_0", "--dry-multiplier 0.0", "--mmproj ''", "-sm layer");
  const Parsed parsed(line + " -c 5");
  REQUIRE(parsed.server.notes.size() == 1);
  CHECK(parsed.server.notes[0].starts_with(split_line(line)[0] + " is ignored: "));
  CHECK(parsed.engine.context_tokens == 5);
}

TEST_CASE("llama-server's values that mean something else here leave the defaults") {
  const Parsed parsed("--cache-ram 0 --reasoning-format deepseek-legacy");
  CHECK_FALSE(parsed.engine.memory.max_snapshot_bytes);
  CHECK(parsed.server.chat.extracts_reasoning);
  CHECK_THAT(Parsed("--sse-ping-interval 5").server.notes.at(0), ContainsSubstring("comment line after 30 s"));
}

TEST_CASE("an error names the flag as it is typed") {
  const auto [line, cause] = GENERATE(table<std::string, std::string>({
      {"-np many", "-np takes a whole number"},
      {"-c -5", "-c takes"},
      {"-c 4k", "-c takes"},
      {"-c 99999999999", "-c takes"},
      {"-c 'a\nb'", "-c takes a whole number from 0 to 2147483647, not \"a\\x0ab\""},
      {"-ngl some", "-ngl takes a whole number, all or auto"},
      {"-ngl", "-ngl needs a value"},
      {"--port 65536", "--port takes"},
      {"-fa maybe", "-fa takes"},
      {"--api-key ,", "--api-key was given an empty value"},
      {"--api-key ''", "--api-key was given an empty value"},
      {"--api-key-file ''", "--api-key-file was given an empty value"},
      {"--ssl-key-file k", "--ssl-cert-file and --ssl-key-file go together"},
      {"--cors-origins example.com", "--cors-origins takes * or origins"},
      {"--api-prefix /a?b", "--api-prefix takes a path"},
      {"-ngld some", "-ngld takes"},
      {"--spec-type draft-eagle3", "--spec-type takes one of none, draft-mtp"},
      {"--spec-policy best", "--spec-policy takes one of adaptive, fixed"},
      {"--spec-draft-p-min nan", "--spec-draft-p-min takes a number from 0 to 1"},
      {"--spec-draft-n-max -1", "--spec-draft-n-max takes"},
      {"--temp 0,6", "--temp takes a number"},
      {"--samplers temperature;top_k", "--samplers takes samplers in the order"},
      {"--chat-template chatlm", "--chat-template takes Jinja text or one of chatml, command-r"},
      {"--chat-template-file absent", "--chat-template-file cannot read \"absent\": no such file"},
      {"--chat-template-kwargs {a:1}", "--chat-template-kwargs takes a JSON object"},
      {"--chat-template-kwargs " + std::string(100000, '['), "--chat-template-kwargs nests more than 64"},
      {"stray", "unexpected argument \"stray\""},
      {"--ctx-siz 5", "unknown flag --ctx-siz; did you mean --ctx-size?"},
      {"-port 5", "unknown flag -port; did you mean --port?"},
      {"--frobnicate", "unknown flag --frobnicate; --help lists"},
      {"--mirostat 2", "--mirostat is not supported, except with 0"},
      {"-ctk iq4_nl", "-ctk takes one of f16, bf16, q8_0, q4_0, not \"iq4_nl\""},
      {"--rope-scaling longrope", "--rope-scaling takes one of none, linear, yarn"},
      {"--rope-scale -2", "--rope-scale takes"},
      {"--yarn-beta-fast 0", "--yarn-beta-fast takes"},
      {"--mmproj a", "--mmproj is not supported"},
      {"--embd-gemma-default", "--embd-gemma-default is not supported"},
      {"-kvo -nkvo", "-nkvo is not supported"},
      {"--dry-multiplier 0.8", "--dry-multiplier is not supported"},
  }));
  const std::string error = Parsed(line).error;
  CHECK(error.substr(0, cause.size()) == cause);
}

TEST_CASE("one start shows every refused flag") {
  const std::string error = Parsed("--mmproj a -c 5 --dry-multiplier 0.8").error;
  CHECK(error.starts_with("--mmproj is not supported"));
  CHECK_THAT(error, ContainsSubstring("\n--dry-multiplier is not supported"));
}

TEST_CASE("adapters add up in order, in llama-server's two spellings of a scale") {
  const Parsed parsed(
      "--lora a,b --lora '' --lora-scaled c:d:0.5,e:-2 --lora-scaled f -0.25 --lora-init-without-apply");
  std::ostringstream listed;
  for (const auto& [path, scale] : parsed.engine.model.adapters) listed << path.string() << ' ' << scale << ';';
  CHECK(listed.str() == "a 1;b 1;c:d 0.5;e -2;f -0.25;");
  CHECK_FALSE(parsed.server.applies_adapters);
  CHECK(Parsed("--lora-scaled a").error.starts_with("--lora-scaled takes PATH:SCALE"));
  CHECK(Parsed("--lora-scaled a:nan").error.starts_with("--lora-scaled takes a number"));
}

TEST_CASE("no error shows a secret") {
  const Parsed parsed(GENERATE(as<std::string>(), "--api-key a s3cret", "--api-key=a, s3cret", "--apikey=s3cret",
                               "--apikey s3cret", "-m --api-key s3cret", "-c --api-key=s3cret", "'--api-key s3cret'",
                               "-hft a s3cret", "-mu https://s3cret@host/a", "--mcp-servers-json s3cret"));
  CHECK_FALSE(parsed.error.empty());
  CHECK_THAT(parsed.error, !ContainsSubstring("s3cret"));
}

TEST_CASE("a command's own list takes spaces, commas and repeats, and replaces its default") {
  std::vector<int> counts{8, 32};
  bool json = false;
  FlagSet flags("outrider bench", "");
  flags.add_integers("--clients", "", counts, 0);
  flags.add_switch("--json", "", json);
  flags.parse({split_line("--clients 1 2,3 --json --clients=4")});
  CHECK(counts == std::vector{1, 2, 3, 4});
  CHECK(json);
  CHECK_THROWS_AS(flags.add_switch("--json", "", json), std::logic_error);
}

}  // namespace
}  // namespace outrider::config
