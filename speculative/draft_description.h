// What a drafter's network is, as read from its header and checked against its target.
#pragma once

#include <optional>
#include <variant>
#include <vector>

#include "config/draft_settings.h"
#include "engine/models/description.h"

namespace outrider::speculative {

// The stream starts as projection * [N(embedding; embedding_norm) ; N(the hidden state before; hidden_norm)].
struct MtpHead {
  engine::VectorId embedding_norm{};
  engine::VectorId hidden_norm{};
  engine::MatrixId projection{};
};

// The stream starts as projection_in * [the target's embedding ; a state of the target's width]. The next draft's state
// is projection_out * the normed stream out of the last layer.
struct Assistant {
  int target_width = 0;
  engine::MatrixId projection_in{};
  engine::MatrixId projection_out{};
  engine::VectorId idle_norm{};  // of the target's width, for ops that must apply one
};

// DSpark, or DFlash, which has neither a Markov nor a confidence head.
struct BlockDraft {
  std::vector<int> taps;  // the target's layers whose inputs lie side by side in a row of features
  engine::MatrixId fusion{};
  engine::VectorId fusion_norm{};
  TokenId mask_token = 0;
  std::optional<engine::MatrixId> embedding_scale;  // diagonal
  int first_row = 0;                                // the row of a block that gives draft 1
  std::optional<engine::MatrixId> markov_in;
  std::optional<engine::MatrixId> markov_out;
  std::optional<engine::VectorId> confidence_weight;
  std::optional<engine::VectorId> confidence_bias;
};

struct DraftDescription {
  config::DraftType type = config::DraftType::kNone;
  int max_drafts = 0;
  // Only attention layers. An assistant's read the target's caches. Any other's have their `keys_values`, and a
  // `cache_index` that follows the target's.
  engine::ModelDescription network;
  std::vector<TokenId> token_ids;  // the target's id for each of the head's outputs; empty if they are the same
  std::variant<MtpHead, Assistant, BlockDraft> parts;
};

struct TargetHeader {
  const engine::ModelFile& file;
  const engine::ModelDescription& model;
  config::ModelSettings settings;  // for a draft that reads the target's caches, and so must turn its queries alike
};

// A header may declare a head that its file lacks.
bool has_mtp_head(const TargetHeader& target);

// These throw ModelError, naming the key, the tensor or the mismatch.
config::DraftType recognise_draft(const engine::ModelFile& file);
// `file` may be the target's own.
DraftDescription describe_mtp(const engine::ModelFile& file, const TargetHeader& target);
DraftDescription describe_assistant(const engine::ModelFile& file, const TargetHeader& target);
DraftDescription describe_block_draft(const engine::ModelFile& file, const TargetHeader& target);

}  // namespace outrider::speculative
