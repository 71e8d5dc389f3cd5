// The prefixes that earlier sequences computed: a radix tree of tokens, with their pages and snapshots.
#pragma once

#include <cstdint>
#include <functional>
#include <list>
#include <map>
#include <optional>
#include <span>
#include <vector>

#include "engine/cache/item_pool.h"

namespace outrider::engine {

// The start of a sequence. Equal tokens give equal state only under one key, which stands for all else that shapes it.
struct Prefix {
  uint64_t key = 0;
  std::span<const TokenId> tokens;
};

// Good until the cache next changes.
struct PrefixMatch {
  int num_known_tokens = 0;     // as far as any cached sequence agrees
  int num_tokens = 0;           // that need not be computed; with recurrent state, only as far as a snapshot
  std::vector<int32_t> pages;   // for those. Past them, the last page holds another sequence's tokens
  std::optional<int> snapshot;  // of the state after them
};

// It holds a reference to each page and snapshot that it knows. What it is given may still be on its way, in steps that
// are queued: copies and later steps run after those.
class PrefixCache {
 public:
  explicit PrefixCache(Caches& caches);
  PrefixCache(const PrefixCache&) = delete;
  PrefixCache& operator=(const PrefixCache&) = delete;
  ~PrefixCache() { clear(); }

  // Whether a prefix can be reused only with a copy of its slot.
  [[nodiscard]] bool needs_snapshots() const { return needs_snapshots_; }
  [[nodiscard]] uint64_t num_evictions() const { return num_evictions_; }

  [[nodiscard]] PrefixMatch find(const Prefix& prefix) const;
  void restore(int snapshot, int slot);

  // `pages` cover the prefix. Their owner may go on writing past its end, but never before it.
  void add(const Prefix& prefix, std::span<const int32_t> pages);
  // The prefix has just been added, and the slot holds the state at its end. It may be passed over for want of room.
  void add_snapshot(const Prefix& prefix, int slot);
  // An item for a snapshot from elsewhere, which may cost another its place. Empty if there is no room even so.
  [[nodiscard]] std::optional<int> allocate_snapshot();
  // Takes such an item over. The prefix has just been added, and the item holds the state at its end.
  void adopt_snapshot(const Prefix& prefix, int snapshot);

  // Forgets all that follows the prefix's first `num_kept_tokens` on its way, with whatever branches off there.
  void erase(const Prefix& prefix, int num_kept_tokens);

  // Forgets the last page of the least recently used prefix, if possible one that no sequence `holds`. That need not
  // free the page, but enough calls free all that only the cache has. The cache must not be empty.
  void evict_page(const std::function<bool(int32_t)>& holds);
  void drop_snapshots();
  void clear();

 private:
  // A stretch of tokens. Each of its pages is good from the page's start up to the node's end, so a page that holds a
  // border between nodes appears in both, perhaps as two copies.
  struct Node {
    Node* parent = nullptr;  // null for a root, which has no tokens
    std::map<TokenId, Node*> children;
    int begin = 0;
    std::vector<TokenId> tokens;
    std::vector<int32_t> pages;   // from the one that holds `begin`
    std::optional<int> snapshot;  // of the state at its end
    std::list<Node>::iterator place;

    [[nodiscard]] int end() const { return begin + static_cast<int>(tokens.size()); }
    [[nodiscard]] int first_page() const { return begin / kernels::kPageTokens; }
  };
  struct SnapshotUse {
    Node* node = nullptr;
    uint64_t time = 0;
  };
  // The last node that agrees with a prefix, at least in part; null if none does.
  struct Reach {
    Node* node = nullptr;
    int num_tokens = 0;
  };

  [[nodiscard]] Reach follow(const Prefix& prefix) const;
  // Returns the node that now ends at `position`.
  Node& split(Node& node, int position);
  Node& add_child(Node& parent, std::span<const TokenId> tokens, std::span<const int32_t> pages);
  void mark_used(Node& node);

  [[nodiscard]] static const Node* snapshot_near(const Node& node);
  void evict_snapshot();
  void drop_snapshot(Node& node);
  void drop_page(int32_t page);
  void drop_subtree(Node& top);

  Caches& caches_;
  bool needs_snapshots_;
  std::map<uint64_t, Node> roots_;        // by key
  std::list<Node> nodes_;                 // least recently used first, and a child always before its parent
  std::map<int, SnapshotUse> snapshots_;  // by item
  uint64_t time_ = 0;
  uint64_t num_evictions_ = 0;
};

}  // namespace outrider::engine
