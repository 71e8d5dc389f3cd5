#include "speculative/draft_reader.h"

#include <cmath>
#include <utility>

#include "engine/concat.h"
#include "engine/formats/printable.h"
#include "engine/formats/tokenizer_keys.h"
#include "engine/models/blocks.h"
#include "engine/models/weights.h"

namespace outrider::speculative {
namespace {

using engine::concat;
using engine::ModelError;
using engine::ModelFile;
using engine::printable;
using engine::TensorInfo;

// Converters make up different names for the rows that only pad a vocabulary.
bool is_padding(const ModelFile& file, size_t token) {
  const std::vector<int64_t>* types = file.metadata().integers(engine::tokenizer_keys::kTokenTypes);
  return types != nullptr && token < types->size() &&
         (*types)[token] == static_cast<int64_t>(engine::TokenType::kUnused);
}

// Samples decide, so that planning reads next to no weights. Were the rest to differ, drafts might too, but no output.
bool are_identical(const ModelFile& file, const TensorInfo& tensor, const ModelFile& other_file,
                   const TensorInfo& other) {
  if (&tensor == &other) return true;
  if (tensor.type != other.type || tensor.dims != other.dims) return false;
  return file.sample(tensor) == other_file.sample(other);
}

// Leaves the queries in `source`, and returns the rest.
engine::MatrixSource split_keys_values(engine::MatrixSource& source, int query_width) {
  engine::MatrixSource rest = source;
  if (source.parts.size() == 1) {
    rest.spec.parts.front().num_outputs -= query_width;
    rest.parts.front().first_row = query_width;
  } else {
    rest.spec.parts.erase(rest.spec.parts.begin());
    rest.parts.erase(rest.parts.begin());
  }
  source.spec.parts = {{source.spec.parts.front().type, query_width}};
  source.parts.resize(1);
  return rest;
}

}  // namespace

DraftReader::DraftReader(const ModelFile& file, const TargetHeader& target, DraftDescription& draft,
                         const std::string& width_key)
    : file_(file), target_(target), draft_(draft), header_(file, draft.network, target.settings) {
  engine::ModelDescription& network = draft.network;
  network.architecture = file.metadata().text("general.architecture").value_or("");
  network.width = header_.integer("embedding_length", engine::kWidthRange);
  if (const int width = header_.integer(width_key, engine::kWidthRange); width != target.model.width) {
    throw ModelError(concat("its width is ", width, ", but the target's is ", target.model.width));
  }
  if (&file != &target.file) check_tokens();
  network.vocab_size = target.model.vocab_size;
  network.trained_context_tokens =
      header_.integer("context_length", {2, engine::kMaxTrainedContextTokens}, target.model.trained_context_tokens);
  network.epsilon = static_cast<float>(header_.positive_number("attention.layer_norm_rms_epsilon"));
  read_token_ids();
}

void DraftReader::check_tokens() const {
  const std::vector<std::string>* tokens = file_.metadata().texts(engine::tokenizer_keys::kTokens);
  if (tokens == nullptr) return;  // the shapes of its tables are still checked
  const std::vector<std::string>& expected = *target_.file.metadata().texts(engine::tokenizer_keys::kTokens);
  if (tokens->size() != expected.size()) {
    throw ModelError(concat("its vocabulary has ", tokens->size(), " tokens, but the target's has ", expected.size()));
  }
  for (size_t id = 0; id < expected.size(); ++id) {
    if ((*tokens)[id] == expected[id] || is_padding(file_, id) || is_padding(target_.file, id)) continue;
    throw ModelError(
        concat("its token ", id, " is ", printable((*tokens)[id]), ", but the target's is ", printable(expected[id])));
  }
}

void DraftReader::read_token_ids() {
  const TensorInfo* tensor = file_.find_tensor("d2t");
  if (tensor == nullptr) return;
  const int vocab_size = target_.model.vocab_size;
  if (tensor->dims.size() != 1 || tensor->dims.front() > vocab_size) {
    throw ModelError(concat("tensor d2t must be a list of at most ", vocab_size, " ids, one for each row of the head"));
  }
  header_.take_tensor(tensor->name, tensor->dims);
  std::vector<bool> is_listed(vocab_size);
  for (const float id : engine::read_vector(file_, {static_cast<int>(tensor->dims.front()), {{tensor->name}}})) {
    if (id < 0 || id >= static_cast<float>(vocab_size) || id != std::floor(id)) {
      throw ModelError(concat("entry ", draft_.token_ids.size(), " of tensor d2t is not a token of the target"));
    }
    const auto token = static_cast<TokenId>(id);
    if (is_listed[token]) {
      throw ModelError(concat("tensor d2t lists token ", token, " twice; it must hold absolute ids, not offsets"));
    }
    is_listed[token] = true;
    draft_.token_ids.push_back(token);
  }
}

int DraftReader::num_head_outputs() const {
  return draft_.token_ids.empty() ? target_.model.vocab_size : static_cast<int>(draft_.token_ids.size());
}

engine::MatrixId DraftReader::borrow(engine::MatrixId target_matrix) {
  const engine::MatrixSource& theirs = target_.model.matrices[static_cast<size_t>(target_matrix)];
  return header_.add_matrix({theirs.spec, theirs.parts, target_matrix});
}

void DraftReader::read_tables(const std::string& embedding, const std::string& head) {
  if (!draft_.token_ids.empty() && !header_.has_tensor(head + ".weight")) {
    throw ModelError(concat("tensor ", head, ".weight is missing, though d2t gives the draft a vocabulary of its own"));
  }
  draft_.network.embedding = read_table(embedding, target_.model.vocab_size, target_.model.embedding);
  draft_.network.head.matrix = read_table(head, num_head_outputs(), target_.model.head.matrix);
}

engine::MatrixId DraftReader::read_table(const std::string& name, int num_rows, engine::MatrixId target_table) {
  const engine::MatrixSource& theirs = target_.model.matrices[static_cast<size_t>(target_table)];
  const TensorInfo* own = file_.find_tensor(name + ".weight");
  if (own == nullptr) return borrow(target_table);
  const engine::MatrixId id = header_.stacked_matrix({{name, num_rows}}, draft_.network.width);
  if (are_identical(file_, *own, target_.file, *target_.file.find_tensor(theirs.parts.front().tensor))) {
    draft_.network.matrices.back().borrowed = target_table;
  }
  return id;
}

engine::AttentionBlock& DraftReader::add_layer(engine::LayerDescription layer) {
  auto& block = std::get<engine::AttentionBlock>(draft_.network.layers.emplace_back(layer).mixer);
  if (block.input.bias) throw ModelError("biases of attention's queries, keys or values are not supported in a draft");
  engine::MatrixSource& queries = draft_.network.matrices[static_cast<size_t>(block.input.matrix)];
  block.keys_values = {header_.add_matrix(split_keys_values(queries, block.shape.query_width()))};
  block.cache_index += target_.model.num_attention_layers;
  return block;
}

void DraftReader::refuse_unused_tensors(std::string_view prefix) const {
  for (const TensorInfo& tensor : file_.tensors()) {
    const std::string& name = tensor.name;
    if (!name.starts_with(prefix) || header_.is_taken(name) || name.ends_with(".input_scale")) continue;
    throw ModelError(concat("tensor ", printable(name), " is not supported in a draft"));
  }
}

}  // namespace outrider::speculative
