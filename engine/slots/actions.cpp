#include "engine/slots/actions.h"

#include <algorithm>
#include <future>
#include <utility>

#include "engine/cache/snapshot_points.h"
#include "engine/slots/limits.h"

namespace outrider::engine {
namespace {

// After that the file gets the tokens alone, which are enough to compute the state again.
constexpr int kMaxSaveAttempts = 2;

Prefix first_of(const Prefix& prefix, int num_tokens) { return {prefix.key, prefix.tokens.first(num_tokens)}; }

// Where the cache has the file's state now, if it has all of it. That counts as a use.
std::optional<StateItems> locate_state(PrefixCache& cache, const Prefix& prefix, const SlotHeader& header) {
  const Prefix covered = first_of(prefix, header.num_state_tokens);
  PrefixMatch match = cache.find(covered);
  if (match.num_tokens != header.num_state_tokens) return std::nullopt;
  StateItems items{std::move(match.pages)};
  for (const int position : header.snapshot_positions) {
    match = cache.find(first_of(prefix, position));
    if (match.num_tokens != position || !match.snapshot) return std::nullopt;
    items.snapshots.push_back(*match.snapshot);
  }
  cache.add(covered, items.pages);
  return items;
}

}  // namespace

SlotActions::SlotActions(StepLoop& loop, const StatePools& pools, const JobContext& context,
                         std::shared_ptr<const SlotStorage> storage)
    : loop_(loop),
      context_(context),
      storage_(std::move(storage)),
      map_(pools, storage_->identity),
      needs_snapshots_(pools.caches.slots.storage().has_contents()),
      has_snapshots_(pools.caches.snapshots.capacity() > 0),
      buffer_(kSlotBatchBytes) {}

void SlotActions::cancel() {
  is_cancelled_ = true;
  doorbell_.ring();
}

// An errand that throws or never runs takes its promise with it.
template <typename Work>
auto SlotActions::ask(const Work& work) {
  if (is_cancelled_) throw SlotCancellation();
  auto promise = std::make_shared<std::promise<decltype(work())>>();
  auto result = promise->get_future();
  std::optional<std::string> failure;
  loop_.post([&work, &failure, own_promise = std::move(promise)] {
    try {
      own_promise->set_value(work());
    } catch (const std::exception& error) {
      failure = error.what();
      throw;
    }
  });
  try {
    return result.get();
  } catch (const std::future_error&) {
    if (failure) throw std::runtime_error(*failure);
    throw SlotCancellation();
  }
}

SlotOutcome SlotActions::save(const SlotSequence& sequence, const std::string& filename) {
  for (int attempt = 0;; ++attempt) {
    SlotHeader header = describe(sequence);
    if (attempt < kMaxSaveAttempts) choose_state(sequence, header);
    if (const std::optional<uint64_t> num_bytes = write(sequence.prefix(), header, filename)) {
      return {.num_tokens = static_cast<int>(sequence.tokens.size()), .num_bytes = *num_bytes};
    }
  }
}

SlotHeader SlotActions::describe(const SlotSequence& sequence) const {
  const ModelIdentity& identity = storage_->identity;
  SlotHeader header{
      .weights = identity.weights, .tokens = sequence.tokens, .num_prompt_tokens = sequence.num_prompt_tokens};
  for (size_t i = 0; i < sequence.adapter_scales.size(); ++i) {
    const float scale = sequence.adapter_scales[i];
    if (scale != 0) header.adapters.push_back({identity.adapters.at(i), scale});
  }
  map_.describe(header);
  return header;
}

// Snapshots are large, so of those on the way it takes the best for each place where the next prompt may part.
void SlotActions::choose_state(const SlotSequence& sequence, SlotHeader& header) {
  const Prefix prefix = sequence.prefix();
  std::vector<int> ends;
  if (needs_snapshots_ && sequence.num_prompt_tokens > 0) {
    ends = likely_branch_points(prefix.tokens.first(sequence.num_prompt_tokens), context_.tokenizer);
    ends.push_back(sequence.num_prompt_tokens);
  }
  ends.push_back(static_cast<int>(prefix.tokens.size()));
  header.num_state_tokens = ask([&] {
    int reach = 0;
    for (const int end : ends) {
      const PrefixMatch match = loop_.governor().cache().find(first_of(prefix, end));
      if (match.snapshot && match.num_tokens > reach) header.snapshot_positions.push_back(match.num_tokens);
      reach = match.num_tokens;
    }
    return reach;
  });
  header.num_pages = pages_for(header.num_state_tokens);
}

// Items may be evicted or replaced between batches, so each batch looks them up again.
std::optional<uint64_t> SlotActions::write(const Prefix& prefix, const SlotHeader& header,
                                           const std::string& filename) {
  NewFile file(storage_->folder, filename);
  SlotWriter writer(file.file(), header);
  const bool is_whole = map_.for_each_batch(header, [&](const StateMap::Batch& batch) {
    const bool is_there = ask([&] {
      const std::optional<StateItems> items = locate_state(loop_.governor().cache(), prefix, header);
      if (items) StateMap::download(batch, *items, buffer_);
      return items.has_value();
    });
    if (is_there) writer.write(std::span(buffer_).first(batch.num_bytes));
    return is_there;
  });
  if (!is_whole) return std::nullopt;
  const uint64_t num_bytes = writer.finish();
  file.commit();
  return num_bytes;
}

SlotOutcome SlotActions::restore(int slot_id, const std::string& filename) {
  const OpenFile file = open_saved_file(storage_->folder, filename);
  SlotReader reader(file, context_.context_tokens);
  SlotSequence sequence = recognise(reader.header());
  if (needs_snapshots_ && !has_snapshots_) {
    throw SlotRefusal("this server has no snapshots, without which this model reuses nothing; see --ctx-checkpoints");
  }
  verify(reader);
  const bool is_imported = map_.can_use(reader.header()) && import(sequence.prefix(), reader);
  const int num_computed_tokens = compute_missing(sequence, is_imported);
  const int num_tokens = ask([&] {
    loop_.slots().set_sequence(slot_id, std::move(sequence));
    loop_.slots().publish();
    return static_cast<int>(reader.header().tokens.size());
  });
  return {.num_tokens = num_tokens, .num_computed_tokens = num_computed_tokens, .num_bytes = file.num_bytes()};
}

SlotSequence SlotActions::recognise(const SlotHeader& header) const {
  const ModelIdentity& identity = storage_->identity;
  if (header.weights != identity.weights) throw SlotRefusal("it was saved with another model");
  const auto is_token = [this](TokenId token) { return token >= 0 && token < context_.tokenizer.vocab_size(); };
  if (!std::ranges::all_of(header.tokens, is_token)) throw SlotRefusal("it has a token that this model lacks");
  SlotSequence sequence{header.tokens, header.num_prompt_tokens};
  for (const AppliedAdapter& adapter : header.adapters) {
    const auto found = std::ranges::find(identity.adapters, adapter.identity);
    if (found == identity.adapters.end()) throw SlotRefusal("it was saved with an adapter that is not loaded");
    sequence.adapter_scales.resize(identity.adapters.size());
    sequence.adapter_scales[found - identity.adapters.begin()] += adapter.scale;
  }
  return sequence;
}

// A pass of its own, so that nothing is evicted for a damaged file.
void SlotActions::verify(SlotReader& reader) {
  for (uint64_t rest_bytes = reader.header().state_bytes(); rest_bytes > 0;) {
    if (is_cancelled_) throw SlotCancellation();
    const std::span<std::byte> piece = std::span(buffer_).first(std::min<uint64_t>(rest_bytes, buffer_.size()));
    reader.read(piece);
    rest_bytes -= piece.size();
  }
  reader.finish();
}

bool SlotActions::import(const Prefix& prefix, SlotReader& reader) {
  const SlotHeader& header = reader.header();
  Governor& governor = loop_.governor();
  if (ask([&] { return locate_state(governor.cache(), prefix, header).has_value(); })) return true;
  const int num_snapshots = needs_snapshots_ ? static_cast<int>(header.snapshot_positions.size()) : 0;
  if (!ask([&] { return governor.begin_import(header.num_pages, num_snapshots); })) return false;
  try {
    return upload(first_of(prefix, header.num_state_tokens), reader);
  } catch (...) {
    loop_.post([&governor] { governor.abandon_import(); });
    throw;
  }
}

// Where the pool has fewer snapshots than the file, the last ones get them.
bool SlotActions::upload(const Prefix& prefix, SlotReader& reader) {
  const std::span<const int> positions = reader.header().snapshot_positions;
  Governor& governor = loop_.governor();
  const bool is_whole = map_.for_each_batch(reader.header(), [&](const StateMap::Batch& batch) {
    reader.read(std::span(buffer_).first(batch.num_bytes));
    return ask([&] {
      if (governor.imported() == nullptr) return false;
      StateItems items = *governor.imported();
      items.snapshots.insert(items.snapshots.begin(), positions.size() - items.snapshots.size(), -1);
      StateMap::upload(batch, items, buffer_);
      return true;
    });
  });
  if (!is_whole) return false;
  reader.finish();
  return ask([&] {
    if (governor.imported() == nullptr) return false;
    governor.finish_import(prefix, positions.last(governor.imported()->snapshots.size()));
    return true;
  });
}

// The prompt is computed apart, so that it leaves the snapshots that it left when it first ran.
int SlotActions::compute_missing(const SlotSequence& sequence, bool is_imported) {
  const int num_tokens = static_cast<int>(sequence.tokens.size());
  const int reach = ask([&] { return loop_.governor().cache().find(sequence.prefix()).num_tokens; });
  // The last snapshot lies before the last round's drafts, which the next request takes in its stride.
  if (num_tokens - reach <= (is_imported && reach > 0 ? kernels::kMaxDrafts : 0)) return 0;
  const bool has_two_parts =
      needs_snapshots_ && reach < sequence.num_prompt_tokens && sequence.num_prompt_tokens < num_tokens;
  const int num_computed_tokens = has_two_parts ? compute(sequence, sequence.num_prompt_tokens) : 0;
  return num_computed_tokens + compute(sequence, num_tokens);
}

int SlotActions::compute(const SlotSequence& sequence, int num_tokens) {
  const std::unique_ptr<Generation> generation =
      loop_.submit({.prompt = {sequence.tokens.begin(), sequence.tokens.begin() + num_tokens},
                    .max_new_tokens = 0,
                    .adapter_scales = sequence.adapter_scales,
                    .slot_id = kNoSlot},
                   [this] { doorbell_.ring(); });
  while (true) {
    static_cast<void>(doorbell_.answer());
    const std::optional<Finish> finish = generation->take().finish;
    if (finish && finish->reason == FinishReason::kLength) return num_tokens - finish->num_cached_tokens;
    if (finish && finish->reason == FinishReason::kError) throw std::runtime_error(finish->detail);
    if (finish || is_cancelled_) throw SlotCancellation();
    doorbell_.wait();
  }
}

SlotOutcome SlotActions::erase(int slot_id) {
  return {.num_tokens = ask([&] {
            SlotTable& slots = loop_.slots();
            const std::shared_ptr<const SlotSequence> sequence = slots.sequence(slot_id);
            loop_.governor().cache().erase(sequence->prefix(), slots.num_shared_tokens(slot_id));
            slots.set_sequence(slot_id, {});
            slots.publish();
            return static_cast<int>(sequence->tokens.size());
          })};
}

}  // namespace outrider::engine
