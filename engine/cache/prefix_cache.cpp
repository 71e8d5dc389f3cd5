#include "engine/cache/prefix_cache.h"

#include <algorithm>
#include <stdexcept>
#include <utility>

#include "engine/cache/snapshot_points.h"

namespace outrider::engine {

using kernels::kPageTokens;

PrefixCache::PrefixCache(Caches& caches) : caches_(caches), needs_snapshots_(caches.slots.storage().has_contents()) {}

PrefixCache::Reach PrefixCache::follow(const Prefix& prefix) const {
  const auto root = roots_.find(prefix.key);
  if (root == roots_.end()) return {};
  Reach reach;
  for (const Node* node = &root->second; reach.num_tokens == node->end(); node = reach.node) {
    const std::span<const TokenId> rest = prefix.tokens.subspan(reach.num_tokens);
    const auto child = rest.empty() ? node->children.end() : node->children.find(rest.front());
    if (child == node->children.end()) break;
    reach = {child->second, reach.num_tokens + count_common_tokens(child->second->tokens, rest)};
  }
  return reach;
}

PrefixMatch PrefixCache::find(const Prefix& prefix) const {
  const Reach reach = follow(prefix);
  PrefixMatch match{.num_known_tokens = reach.num_tokens, .num_tokens = reach.num_tokens};
  const Node* node = reach.node;
  if (needs_snapshots_) {
    while (node != nullptr && (!node->snapshot || node->end() > reach.num_tokens)) node = node->parent;
    match.num_tokens = node != nullptr ? node->end() : 0;
    if (node != nullptr) match.snapshot = node->snapshot;
  }
  // From the end, since the deepest node has the fullest copy of a page.
  match.pages.resize(pages_for(match.num_tokens));
  for (int page = pages_for(match.num_tokens) - 1; page >= 0; --page) {
    while (node->first_page() > page) node = node->parent;
    match.pages[page] = node->pages[page - node->first_page()];
  }
  return match;
}

void PrefixCache::restore(int snapshot, int slot) {
  caches_.slots.storage().copy(slot, caches_.snapshots.storage(), snapshot);
  snapshots_.at(snapshot).time = ++time_;
}

void PrefixCache::add(const Prefix& prefix, std::span<const int32_t> pages) {
  if (prefix.tokens.empty()) return;
  const Reach reach = follow(prefix);
  Node* node = reach.node;
  if (reach.num_tokens < std::ssize(prefix.tokens)) {
    // Clients choose the scales, and so the keys: the roots of emptied trees would pile up.
    if (!roots_.contains(prefix.key))
      std::erase_if(roots_, [](const auto& root) { return root.second.children.empty(); });
    node = &add_child(node != nullptr ? split(*node, reach.num_tokens) : roots_[prefix.key], prefix.tokens, pages);
  }
  mark_used(*node);
}

PrefixCache::Node& PrefixCache::split(Node& node, int position) {
  if (position == node.end()) return node;
  const auto cut = node.tokens.begin() + (position - node.begin);
  const auto place =
      nodes_.insert(std::next(node.place),
                    {.parent = node.parent,
                     .children = {{*cut, &node}},
                     .begin = node.begin,
                     .tokens = {node.tokens.begin(), cut},
                     .pages = {node.pages.begin(), node.pages.begin() + (pages_for(position) - node.first_page())}});
  Node& head = *place;
  head.place = place;
  head.parent->children.at(head.tokens.front()) = &head;
  if (position % kPageTokens != 0) caches_.pages.share(head.pages.back());

  node.tokens = std::vector(cut, node.tokens.end());
  node.pages = std::vector(node.pages.begin() + (position / kPageTokens - node.first_page()), node.pages.end());
  node.begin = position;
  node.parent = &head;
  return head;
}

// `tokens` and `pages` are the whole prefix's.
PrefixCache::Node& PrefixCache::add_child(Node& parent, std::span<const TokenId> tokens,
                                          std::span<const int32_t> pages) {
  const int begin = parent.end();
  Node& child = nodes_.emplace_front(
      Node{.parent = &parent,
           .begin = begin,
           .tokens = {tokens.begin() + begin, tokens.end()},
           .pages = {pages.begin() + begin / kPageTokens, pages.begin() + pages_for(static_cast<int>(tokens.size()))}});
  child.place = nodes_.begin();
  parent.children.emplace(child.tokens.front(), &child);
  for (const int32_t page : child.pages) caches_.pages.share(page);
  // The child's first page serves the nodes that end in it too, so a growing chat leaves no half-filled copies behind.
  for (Node* node = &parent; pages_for(node->end()) > child.first_page(); node = node->parent) {
    caches_.pages.share(child.pages.front());
    caches_.pages.release(std::exchange(node->pages.back(), child.pages.front()));
  }
  return child;
}

void PrefixCache::mark_used(Node& node) {
  for (Node* next = &node; next->parent != nullptr; next = next->parent) {
    nodes_.splice(nodes_.end(), nodes_, next->place);
  }
}

void PrefixCache::add_snapshot(const Prefix& prefix, int slot) {
  if (prefix.tokens.empty()) return;
  const Reach reach = follow(prefix);
  Node& node = split(*reach.node, reach.num_tokens);
  if (!node.snapshot) {
    ItemPool& pool = caches_.snapshots;
    if (!pool.can_hold(pool.num_used() + 1) && snapshot_near(node) != nullptr) return;
    node.snapshot = allocate_snapshot();
    if (!node.snapshot) return;
    pool.storage().copy(*node.snapshot, caches_.slots.storage(), slot);
  }
  snapshots_[*node.snapshot] = {&node, ++time_};
}

std::optional<int> PrefixCache::allocate_snapshot() {
  ItemPool& pool = caches_.snapshots;
  if (!pool.can_hold(pool.num_used() + 1)) {
    if (snapshots_.empty()) return std::nullopt;
    evict_snapshot();
  }
  return pool.allocate();
}

void PrefixCache::adopt_snapshot(const Prefix& prefix, int snapshot) {
  const Reach reach = follow(prefix);
  Node& node = split(*reach.node, reach.num_tokens);
  if (node.snapshot) {
    caches_.snapshots.release(snapshot);
  } else {
    node.snapshot = snapshot;
  }
  snapshots_[*node.snapshot] = {&node, ++time_};
}

void PrefixCache::erase(const Prefix& prefix, int num_kept_tokens) {
  if (num_kept_tokens >= std::ssize(prefix.tokens)) return;
  const Reach reach = follow({prefix.key, prefix.tokens.first(num_kept_tokens + 1)});
  if (reach.num_tokens <= num_kept_tokens) return;
  if (reach.node->begin < num_kept_tokens) split(*reach.node, num_kept_tokens);
  drop_subtree(*reach.node);
}

// A long chat is a deep tree, so this does not recurse.
void PrefixCache::drop_subtree(Node& top) {
  top.parent->children.erase(top.tokens.front());
  for (std::vector<Node*> doomed{&top}; !doomed.empty();) {
    Node& node = *doomed.back();
    doomed.pop_back();
    for (const auto& [token, child] : node.children) doomed.push_back(child);
    drop_snapshot(node);
    for (const int32_t page : node.pages) drop_page(page);
    nodes_.erase(node.place);
  }
}

// An earlier node whose snapshot is nearly as good as this one's, or null.
const PrefixCache::Node* PrefixCache::snapshot_near(const Node& node) {
  for (const Node* next = node.parent; next != nullptr && is_near(next->end(), node.end()); next = next->parent) {
    if (next->snapshot) return next;
  }
  return nullptr;
}

// Those that hardly save anything go first, and then the least recently used.
void PrefixCache::evict_snapshot() {
  const auto worth = [](const auto& entry) {
    return std::pair(snapshot_near(*entry.second.node) == nullptr, entry.second.time);
  };
  const SnapshotUse victim = std::ranges::min_element(snapshots_, {}, worth)->second;
  if (const Node* heir = snapshot_near(*victim.node)) {
    uint64_t& time = snapshots_.at(*heir->snapshot).time;
    time = std::max(time, victim.time);
  }
  drop_snapshot(*victim.node);
}

void PrefixCache::drop_snapshot(Node& node) {
  if (!node.snapshot) return;
  caches_.snapshots.release(*node.snapshot);
  snapshots_.erase(*node.snapshot);
  node.snapshot.reset();
  ++num_evictions_;
}

void PrefixCache::drop_page(int32_t page) {
  const int num_used = caches_.pages.num_used();
  caches_.pages.release(page);
  num_evictions_ += num_used - caches_.pages.num_used();
}

void PrefixCache::evict_page(const std::function<bool(int32_t)>& holds) {
  if (nodes_.empty()) throw std::logic_error("evicting from an empty cache");
  const auto idle = std::ranges::find_if(
      nodes_, [&](const Node& node) { return node.children.empty() && !holds(node.pages.back()); });
  Node& leaf = idle != nodes_.end() ? *idle : nodes_.front();
  drop_snapshot(leaf);
  drop_page(leaf.pages.back());
  leaf.pages.pop_back();
  if (leaf.pages.empty()) {
    leaf.parent->children.erase(leaf.tokens.front());
    nodes_.erase(leaf.place);
    return;
  }
  leaf.tokens.resize((leaf.first_page() + leaf.pages.size()) * kPageTokens - leaf.begin);
  if (leaf.tokens.size() < leaf.tokens.capacity() / 2) leaf.tokens.shrink_to_fit();
}

void PrefixCache::drop_snapshots() {
  while (!snapshots_.empty()) drop_snapshot(*snapshots_.begin()->second.node);
}

void PrefixCache::clear() {
  drop_snapshots();
  for (const Node& node : nodes_) {
    for (const int32_t page : node.pages) drop_page(page);
  }
  nodes_.clear();
  roots_.clear();
}

}  // namespace outrider::engine
