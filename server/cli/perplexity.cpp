// outrider perplexity
#include <cstdlib>
#include <iostream>

#include "engine/concat.h"
#include "engine/loaded_model.h"
#include "engine/quality/evaluation.h"
#include "kernels/backends.h"
#include "server/cli/commands.h"
#include "server/cli/model_source.h"
#include "server/cli/perplexity_flags.h"
#include "server/cli/perplexity_report.h"

namespace outrider::cli {
namespace {

// Before the long load, since a text that is too short is the commonest mistake.
engine::ChunkedText cut_text(const PerplexityOptions& options) {
  constexpr int kDefaultChunkTokens = 512;
  const std::filesystem::path& path = options.engine.model_path;
  engine::ChunkedText text{options.engine.context_tokens > 0 ? options.engine.context_tokens : kDefaultChunkTokens};
  text.tokens = engine::naming_model(path, [&] {
    const engine::Tokenizer tokenizer(engine::open_model_file(path)->metadata());
    return tokenizer.encode(options.text, {.add_special = true, .parse_special = false});
  });
  if (text.num_chunks() < 2) {
    throw std::runtime_error(engine::concat("the text has ", text.tokens.size(), " tokens, fewer than two chunks of ",
                                            text.chunk_tokens, "; give a longer one, or lower -c"));
  }
  text.tokens.resize(text.tokens.size() - text.tokens.size() % text.chunk_tokens);
  return text;
}

engine::Hardware reference_hardware(const config::EngineSettings& settings) {
  engine::Hardware hardware = engine::find_hardware(settings);
  hardware.cpu = kernels::make_reference_backend();
  return hardware;
}

std::shared_ptr<engine::LoadedModel> load_for_chunks(const PerplexityOptions& options, int chunk_tokens) {
  config::EngineSettings settings = options.engine;
  settings.context_tokens = chunk_tokens;
  settings.max_sequences = 1;
  engine::LoadOptions load;
  if (options.uses_reference) {
    settings.num_gpu_layers = 0;
    load.find_hardware = reference_hardware;
  }
  std::shared_ptr<engine::LoadedModel> model = engine::load_model(settings, load);
  if (model->info.is_encoder) throw std::runtime_error("this model is an encoder, and predicts no next token");
  return model;
}

void report_perplexity(const PerplexityOptions& options) {
  using enum PerplexityReport::Form;
  const auto base = options.compares ? std::make_unique<engine::BaseLogits>(options.base_path) : nullptr;
  engine::Evaluation evaluation{.text = base ? base->text() : cut_text(options),
                                .base = base.get(),
                                .save_path = base ? "" : options.base_path,
                                .num_threads = options.engine.num_threads};
  engine::ChunkedText& text = evaluation.text;
  text.keep_chunks(options.max_chunks);
  const std::shared_ptr<engine::LoadedModel> model = load_for_chunks(options, text.chunk_tokens);
  std::cerr << "scoring " << text.scored_per_chunk() << " tokens in each of " << text.num_chunks() << " chunks of "
            << text.chunk_tokens << '\n';

  const PerplexityReport::Form plain_form = options.prints_columns ? kColumns : kOneLine;
  PerplexityReport report(base ? kDivergence : plain_form, text.chunk_tokens, std::cout);
  evaluation.on_chunk = [&report](std::span<const kernels::RowScore> scores) { report.add_chunk(scores); };
  engine::evaluate(*model, evaluation);
  report.finish();
}

}  // namespace

int run_perplexity(const std::vector<std::string>& arguments) {
  PerplexityOptions options;
  config::FlagSet flags("outrider perplexity",
                        "Measure how well a model predicts a text, or how far it is from another.");
  add_perplexity_flags(flags, options);
  if (const std::optional<int> status = config::parse_flags(flags, arguments)) return *status;
  for (const std::string& note : flags.notes()) std::cerr << note << '\n';
  resolve_model_path(options.engine);
  report_perplexity(options);
  return EXIT_SUCCESS;
}

}  // namespace outrider::cli
