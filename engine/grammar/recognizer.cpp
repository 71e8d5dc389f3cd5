#include "engine/grammar/recognizer.h"

#include <algorithm>
#include <utility>

#include "engine/grammar/pattern.h"
#include "engine/grammar/token_tables.h"

namespace outrider::engine::grammar {
namespace {

constexpr size_t kNumByteValues = 256;
constexpr size_t kStepsPerItem = 16;  // a step is about what trying one edge costs

}  // namespace

size_t Recognizer::ItemHash::operator()(const Item& item) const {
  return (item.node * size_t{1'000'003} + item.context) * 998'244'353 + item.counter;
}

size_t Recognizer::ItemHash::operator()(const Items& items) const {
  size_t hash = 0;
  for (const Item& item : items) hash = hash * 0x9E3779B97F4A7C15 + (*this)(item);
  return hash;
}

int32_t Recognizer::ItemSets::intern(Items items, size_t max_items) {
  constexpr size_t kBytesPerEntry = 100;
  std::sort(items.begin(), items.end());
  items.erase(std::unique(items.begin(), items.end()), items.end());
  if (items.size() > max_items) items = Items(items.begin(), items.begin() + static_cast<ptrdiff_t>(max_items));
  const auto [entry, is_new] = ids_.try_emplace(std::move(items), static_cast<int32_t>(sets_.size()));
  if (is_new) {
    sets_.push_back(&entry->first);
    num_bytes_ += kBytesPerEntry + entry->first.capacity() * sizeof(Item);
  }
  return entry->second;
}

Recognizer::Recognizer(const Network& network) : network_(network), moves_(kNumByteValues, kDead) {}

// Also fills in the neighbouring bytes that the same edges take.
StateId Recognizer::find_move(StateId state, uint8_t byte) {
  int first = 0;
  int last = kNumByteValues - 1;
  Items kernel;
  for (const Item& item : states_[state]) {
    const Node& node = network_.nodes[item.node];
    num_steps_ += 1 + node.num_edges;
    for (const Edge& edge : network_.edges_of(node)) {
      if (edge.last_byte < byte) {
        first = std::max(first, edge.last_byte + 1);
      } else if (edge.first_byte > byte) {
        last = std::min(last, edge.first_byte - 1);
      } else {
        first = std::max<int>(first, edge.first_byte);
        last = std::min<int>(last, edge.last_byte);
        kernel.push_back({edge.target, item.context, item.counter});
      }
    }
  }
  const StateId next = close(std::move(kernel));
  std::fill_n(&moves_[state * kNumByteValues + first], last - first + 1, next);
  return next;
}

StateId Recognizer::step_spelled(StateId state, uint8_t byte) {
  Items kernel;
  num_steps_ += states_[state].size();
  for (const Item& item : states_[state]) {
    const Node& node = network_.nodes[item.node];
    if (node.kind != Node::Kind::kSpelledBytes) continue;
    const Edge& edge = network_.edges[node.first_edge];
    if (edge.first_byte == byte) kernel.push_back({edge.target, item.context, item.counter});
  }
  return close(std::move(kernel));
}

StateId Recognizer::step_token(StateId state, TokenId token, StateId after_bytes) {
  if (network_.token_sets.empty()) return after_bytes;
  Items kernel = states_[after_bytes];
  for (const Item& item : states_[state]) {
    const Node& node = network_.nodes[item.node];
    if (node.kind == Node::Kind::kTokens && has_token(network_.token_sets[node.operand], token)) {
      kernel.push_back({node.next, item.context, item.counter});
    }
  }
  return close(std::move(kernel));
}

StateId Recognizer::without_far_counts(StateId state, size_t num_bytes) {
  const auto lowest_alike = [&](const Item& item) -> uint32_t {
    const Node& node = network_.nodes[item.node];
    const size_t reach = item.counter + num_bytes + 1;
    if (node.kind != Node::Kind::kRepeat) return reach < node.count_limit ? 0 : item.counter;
    const Repetition& repetition = network_.repetitions[node.operand];
    if (std::cmp_less(reach, repetition.min_count)) return 0;
    return std::cmp_less(reach, repetition.max_count) ? std::min<uint32_t>(item.counter, repetition.min_count)
                                                      : item.counter;
  };
  const auto is_far = [&](const Item& item) { return lowest_alike(item) != item.counter; };
  const auto clear_far_counts = [&](Items items) {
    for (Item& item : items) item.counter = lowest_alike(item);
    return items;
  };
  // A character is a rule of its own, so a string's count is mostly with an item's callers.
  Items items = clear_far_counts(states_[state]);
  for (Item& item : items) {
    if (const Items& callers = contexts_[item.context]; std::any_of(callers.begin(), callers.end(), is_far)) {
      item.context = contexts_.intern(clear_far_counts(callers), max_readings_);
    }
  }
  return items == states_[state] ? state : add_state(std::move(items));
}

bool Recognizer::is_complete(StateId state) const {
  return state != kDead && states_[state].front().node == Network::kAccept;  // no item sorts before it
}

std::vector<const std::vector<uint32_t>*> Recognizer::token_sets(StateId state) const {
  std::vector<const std::vector<uint32_t>*> sets;
  for (const Item& item : states_[state]) {
    const Node& node = network_.nodes[item.node];
    if (node.kind == Node::Kind::kTokens) sets.push_back(&network_.token_sets[node.operand]);
  }
  std::sort(sets.begin(), sets.end());
  sets.erase(std::unique(sets.begin(), sets.end()), sets.end());
  return sets;
}

StateId Recognizer::close(Items kernel) {
  if (kernel.empty()) return kDead;
  Closure closure{.pending = std::move(kernel)};
  drain(closure, /*follows_returns=*/true);
  // By falling rank, so that a rule starts only when all its callers are known. If it returns at once, they have gone
  // on already.
  while (!closure.calls.empty()) {
    auto call = closure.calls.extract(std::prev(closure.calls.end()));
    auto& [entry, context] = call.mapped();
    closure.pending.push_back({.node = entry, .context = contexts_.intern(std::move(context), max_readings_)});
    drain(closure, /*follows_returns=*/false);
  }
  return add_state(std::move(closure.waiting));
}

void Recognizer::drain(Closure& closure, bool follows_returns) {
  closure.has_way_on = false;
  const size_t last_step = num_steps_ + 4 * kStepsPerItem * max_readings_;
  while (!closure.pending.empty()) {
    if (closure.has_way_on && num_steps_ > last_step) return closure.pending.clear();
    const Item item = closure.pending.back();
    closure.pending.pop_back();
    num_steps_ += kStepsPerItem;
    if (!network_.nodes[item.node].is_live || !closure.seen.insert(item).second) continue;
    if (item.node != Network::kReturn) {
      advance(item, closure);
    } else if (follows_returns) {
      const Items& callers = contexts_[item.context];
      num_steps_ += callers.size();
      closure.pending.insert(closure.pending.end(), callers.begin(), callers.end());
    }
  }
}

void Recognizer::advance(const Item& item, Closure& closure) {
  const Node& node = network_.nodes[item.node];
  const auto go_to = [&](NodeId next, uint32_t counter) { closure.pending.push_back({next, item.context, counter}); };
  switch (node.kind) {
    case Node::Kind::kFork:
      for (const Edge& edge : network_.edges_of(node)) go_to(edge.target, item.counter);
      break;
    case Node::Kind::kCall:
      add_call(network_.callee(node), {node.next, item.context, item.counter}, closure);
      if (network_.rule(network_.callee(node)).matches_empty) go_to(node.next, item.counter);
      break;
    case Node::Kind::kRepeat:
      advance_repetition(item, closure);
      break;
    case Node::Kind::kCount:
      if (item.counter < node.operand) go_to(node.next, item.counter + 1);
      break;
    case Node::Kind::kMark:
      if ((item.counter & node.operand) == 0) go_to(node.next, item.counter | node.operand);
      break;
    case Node::Kind::kRequire:
      if ((item.counter & node.operand) == node.operand) go_to(node.next, 0);
      break;
    default:
      closure.waiting.push_back(item);
      closure.has_way_on = true;
  }
}

void Recognizer::advance_repetition(const Item& item, Closure& closure) {
  const Node& node = network_.nodes[item.node];
  const auto [body, min_count, max_count] = network_.repetitions[node.operand];
  const bool has_enough = std::cmp_greater_equal(item.counter, min_count) || network_.rule(body).matches_empty;
  if (has_enough) closure.pending.push_back({.node = node.next, .context = item.context});
  if (std::cmp_equal(item.counter, max_count)) return;
  const bool counts = !has_enough || max_count != Pattern::kUnbounded;
  add_call(body, {item.node, item.context, item.counter + (counts ? 1 : 0)}, closure);
}

void Recognizer::add_call(RuleId callee, const Item& continuation, Closure& closure) {
  const Rule& rule = network_.rule(callee);
  auto& [entry, context] = closure.calls[rule.rank];
  entry = rule.entry;
  if (!rule.matches_empty && network_.nodes[entry].is_live) {
    closure.has_way_on = true;
  }
  if (continuation.node != Network::kReturn) return context.push_back(continuation);
  // A call at the end of a rule returns straight to that rule's callers, so recursion there is a loop.
  const Items& callers = contexts_[continuation.context];
  num_steps_ += kStepsPerItem * callers.size();
  if (context.size() < max_readings_) context.insert(context.end(), callers.begin(), callers.end());
}

StateId Recognizer::add_state(Items items) {
  const StateId state = states_.intern(std::move(items), max_readings_);
  if (moves_.size() < states_.size() * kNumByteValues) {
    moves_.resize(states_.size() * kNumByteValues, kUnknown);
    num_steps_ += kNumByteValues;
  }
  return state;
}

size_t Recognizer::num_bytes() const {
  return states_.num_bytes() + contexts_.num_bytes() + moves_.size() * sizeof(StateId);
}

void Recognizer::keep_only(std::span<StateId> states) {
  const ItemSets old_states = std::exchange(states_, {});
  const ItemSets old_contexts = std::exchange(contexts_, {});
  moves_.resize(kNumByteValues);

  std::vector<bool> is_used(old_contexts.size());
  const auto use = [&](const Items& items) {
    for (const Item& item : items) is_used[item.context] = true;
  };
  for (const StateId state : states) use(old_states[state]);
  for (auto context = static_cast<int32_t>(is_used.size()) - 1; context > 0; --context) {
    if (is_used[context]) use(old_contexts[context]);
  }

  std::vector<int32_t> new_ids(old_contexts.size());
  const auto renumbered = [&](Items items) {
    for (Item& item : items) item.context = new_ids[item.context];
    return items;
  };
  for (int32_t context = 1; context < std::ssize(new_ids); ++context) {
    if (is_used[context]) new_ids[context] = contexts_.intern(renumbered(old_contexts[context]), max_readings_);
  }
  for (StateId& state : states) state = add_state(renumbered(old_states[state]));

  // Only ambiguity makes what is still needed so large, and it would grow with the square of the text.
  constexpr size_t kMaxKeptBytes = size_t{32} << 20U;
  constexpr size_t kFewReadings = 256;
  if (num_bytes() > kMaxKeptBytes) max_readings_ = kFewReadings;
}

}  // namespace outrider::engine::grammar
