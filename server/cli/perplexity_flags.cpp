#include "server/cli/perplexity_flags.h"

#include <array>
#include <cerrno>
#include <cstdio>
#include <memory>
#include <system_error>

#include "config/engine_flags.h"
#include "config/flag_groups.h"
#include "config/words.h"
#include "engine/quality/chunked_text.h"

namespace outrider::cli {
namespace {

// The size is not asked for, since the file may be a pipe.
std::string read_corpus(const config::FlagValue& name) {
  constexpr size_t kMaxBytes = 256 * config::kMebibyte;
  const auto refuse = [&name](const std::string& cause) {
    name.refuse("cannot read \"" + config::one_line(name.text()) + "\": " + cause);
  };
  const auto close = [](std::FILE* file) { std::fclose(file); };
  const std::unique_ptr<std::FILE, decltype(close)> file(std::fopen(name.path().c_str(), "rbe"));
  if (!file) refuse(std::generic_category().message(errno));
  std::string bytes;
  std::array<char, 1 << 16> piece{};
  while (const size_t num_read = std::fread(piece.data(), 1, piece.size(), file.get())) {
    if (bytes.append(piece.data(), num_read).size() > kMaxBytes) refuse("it is larger than 256 MiB");
  }
  if (std::ferror(file.get()) != 0) refuse(std::generic_category().message(errno));
  return bytes;
}

std::string read_corpus_text(const config::FlagValue& name) {
  const std::string bytes = read_corpus(name);
  if (bytes.find('\0') != std::string::npos) name.refuse("names a file that is not text, or not saved as UTF-8");
  std::string text = config::plain_lines(bytes);
  if (text.ends_with('\n')) text.pop_back();
  return text;
}

void check_together(const PerplexityOptions& options) {
  const auto refuse_if = [](bool is_wrong, const char* message) {
    if (is_wrong) throw config::UsageError(message);
  };
  const int chunk_tokens = options.engine.context_tokens;
  refuse_if(options.compares && options.base_path.empty(), "--kl-divergence needs --kl-divergence-base FILE");
  refuse_if(!options.compares && options.text.empty(), "there is no text; name a file with -f");
  refuse_if(chunk_tokens > 0 && chunk_tokens < engine::kMinChunkTokens, "-c must be 4 or more");
  refuse_if(options.uses_reference && options.engine.num_gpu_layers.value_or(0) > 0,
            "--reference runs on the CPU; leave out -ngl");
}

}  // namespace

void add_perplexity_flags(config::FlagSet& flags, PerplexityOptions& options) {
  using Value = const config::FlagValue&;
  flags.add({"-f --file", "FILE", "", "The text to score, in chunks of -c tokens (default 512)",
             [&](Value value) { options.text = read_corpus_text(value); }});
  flags.add({"-bf --binary-file", "FILE", "", "The same, with every byte as it is",
             [&](Value value) { options.text = read_corpus(value); }});
  flags.add_text("-p --prompt", "TEXT", "The text itself", options.text);
  flags.add_integer("--chunks", "Most chunks to score (default and -1: all)", options.max_chunks, -1);
  flags.add({"--kl-divergence-base --save-all-logits", "FILE", "",
             "Write the logits here, or with --kl-divergence read them",
             [&](Value value) { options.base_path = value.path(); }});
  flags.add_switch("--kl-divergence", "Compare with the base, on its text and in its chunks", options.compares);
  flags.add({"--ppl-output-type", "0|1", "", "1 prints a line for each chunk",
             [&](Value value) { options.prints_columns = value.integer(0, 1) == 1; }});
  flags.add_switch("--reference", "Run on the slow FP32 code that defines each kernel", options.uses_reference);
  config::add_engine_flags(flags, options.engine);

  config::add_ignored_flags(flags);
  flags.add({"-s --seed", "N", "", "", [&flags](Value value) { flags.ignore(value, "nothing is drawn"); }});
  config::add_refused_flags(flags);
  const auto refuse = [](Value value) { value.refuse("is not supported: only perplexity and KL divergence are"); };
  for (const char* name : {"--hellaswag", "--winogrande", "--multiple-choice"}) flags.add({name, "", "", "", refuse});
  for (const char* name : {"--hellaswag-tasks", "--winogrande-tasks", "--multiple-choice-tasks"}) {
    flags.add({name, "N", "", "", refuse});
  }
  flags.add({"--ppl-stride", "N", "", "", [](Value value) {
               if (value.integer(0) > 0) value.refuse("is not supported: chunks never overlap");
             }});
  flags.on_finish([&options] { check_together(options); });
}

}  // namespace outrider::cli
