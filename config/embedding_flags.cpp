// The flags of embeddings and reranking.
#include "config/flag_groups.h"

namespace outrider::config {

void add_embedding_flags(FlagSet& flags, EngineSettings& engine, ServerSettings& server) {
  flags.begin_section("Embeddings");
  flags.add({"--embedding --embeddings", "", "LLAMA_ARG_EMBEDDINGS",
             "Serve embeddings from a model that also generates, without drafting",
             [&](const FlagValue&) { server.embeddings = true; }});
  flags.add({"--rerank --reranking", "", "LLAMA_ARG_RERANKING", "The same as --embeddings --pooling rank",
             [&](const FlagValue&) { server.embeddings = server.reranking = true; }});
  flags.add({"--pooling", "TYPE", "LLAMA_ARG_POOLING", "none, mean, cls, last or rank (default: the model's)",
             [&](const FlagValue& value) {
               engine.model.pooling = value.choice<Pooling>({{"none", Pooling::kNone},
                                                             {"mean", Pooling::kMean},
                                                             {"cls", Pooling::kFirst},
                                                             {"last", Pooling::kLast},
                                                             {"rank", Pooling::kRank}});
             }});
  flags.add_integer("--embd-normalize", "-1 for none, 0 to fill 16-bit integers, or the p of a p-norm",
                    server.embedding_norm, -1);
  flags.on_finish([&flags, &engine, &server] {
    if (server.reranking) {
      if (engine.model.pooling.value_or(Pooling::kRank) != Pooling::kRank) {
        flags.ignore({"--pooling", ""}, "--reranking pools by rank");
      }
      engine.model.pooling = Pooling::kRank;
    }
    if (!server.embeddings) return;
    // A drafter works in the buffer that holds the hidden rows.
    const DraftSettings& draft = engine.draft;
    if (!draft.is_off() && (!draft.model_path.empty() || !draft.hub_model.empty() || !draft.types.empty())) {
      flags.ignore({"drafting", ""}, "a server of embeddings does not draft");
    }
    engine.draft = {.types = {DraftType::kNone}};
  });
}

}  // namespace outrider::config
