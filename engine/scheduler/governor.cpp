#include "engine/scheduler/governor.h"

#include <algorithm>
#include <utility>

#include "engine/cache/snapshot_points.h"

namespace outrider::engine {

Governor::Governor(Caches& caches) : caches_(caches), cache_(caches), num_holders_(caches.pages.capacity()) {
  set_caching(true);
}

bool Governor::can_hold(ItemPool& pool, int num_items) {
  if (pool.can_hold(num_items)) return true;
  if (num_items <= pool.capacity()) was_denied_ = true;
  return false;
}

bool Governor::has_room_for_pages(int num_pages) { return can_hold(caches_.pages, num_committed_pages() + num_pages); }

bool Governor::has_free_slot() { return can_hold(caches_.slots, caches_.slots.num_used() + 1); }

bool Governor::yield_snapshots() {
  if (!was_denied_ || !cache_.needs_snapshots() || caches_.snapshots.storage().num_backed() == 0) return false;
  abandon_import();
  cache_.drop_snapshots();
  caches_.snapshots.shrink(0);
  was_denied_ = false;
  return true;
}

// The last token is always computed, for its logits.
PrefixMatch Governor::find_prefix(const Sequence& sequence) const {
  if (!uses_cache(sequence)) return {};
  return cache_.find({*sequence.cache_key, std::span(sequence.tokens).first(sequence.tokens.size() - 1)});
}

int Governor::num_pages_to_admit(const Sequence& sequence, const PrefixMatch& match) const {
  const auto whole_pages = std::span(match.pages).first(match.num_tokens / kernels::kPageTokens);
  const auto num_held = std::ranges::count_if(whole_pages, [&](int32_t page) { return num_holders_[page] > 0; });
  return pages_for(sequence.num_wanted()) - static_cast<int>(num_held);
}

void Governor::admit(Sequence& sequence, const PrefixMatch& match) {
  sequence.slot = caches_.slots.allocate();
  if (match.snapshot) cache_.restore(*match.snapshot, sequence.slot);
  sequence.pages = match.pages;
  for (const int32_t page : sequence.pages) {
    caches_.pages.share(page);
    hold(page);
  }
  if (match.num_tokens % kernels::kPageTokens != 0) sequence.pages.back() = make_private(sequence.pages.back());
  sequence.num_reserved_pages = static_cast<int>(sequence.pages.size());
  reserve_pages(sequence, pages_for(sequence.num_wanted()));

  sequence.num_computed = sequence.state_position = sequence.num_offered = sequence.last_snapshot_point =
      match.num_tokens;
  for (const int position : sequence.branch_points) add_branch_point(sequence, position);
  add_branch_point(sequence, match.num_known_tokens);
}

void Governor::add_branch_point(Sequence& sequence, int position) const {
  if (!uses_cache(sequence) || !cache_.needs_snapshots()) return;
  if (position <= sequence.num_computed || position >= sequence.num_prompt_tokens) return;
  add_snapshot_point(sequence.snapshot_points, sequence.last_snapshot_point, position);
}

// A held page that the sequence may write to. With no room for a copy, eviction ends by leaving it the page itself.
int32_t Governor::make_private(int32_t page) {
  while (!has_free_page() && caches_.pages.is_shared(page)) evict_page();
  if (!caches_.pages.is_shared(page)) return page;
  const int32_t copy = take_page();
  caches_.pages.storage().copy(copy, caches_.pages.storage(), page);
  let_go(page);
  return copy;
}

void Governor::offer_prompt(Sequence& sequence) {
  const int position = sequence.num_computed;
  const bool is_at_point = std::erase(sequence.snapshot_points, position) > 0;
  if (is_at_point) sequence.last_snapshot_point = position;
  offer(sequence, position, is_at_point || position == sequence.num_prompt_tokens);
  sequence.num_offered = position;
}

// Accepted drafts are not yet part of the slot's state, so its snapshot lies before them and its log is ignored.
void Governor::dismiss(Sequence& sequence) {
  if (sequence.state_position <= std::ssize(sequence.tokens)) {
    offer(sequence, sequence.state_position, /*with_snapshot=*/true);
    if (sequence.num_accepted_drafts > 0) {
      offer(sequence, sequence.state_position + sequence.num_accepted_drafts, /*with_snapshot=*/false);
    }
  }
  release_pages(sequence, 0);
  caches_.slots.release(sequence.slot);
  sequence.slot = -1;
  sequence.num_computed = sequence.state_position = sequence.num_accepted_drafts = 0;
  sequence.snapshot_points.clear();
}

void Governor::offer(const Sequence& sequence, int num_tokens, bool with_snapshot) {
  if (!uses_cache(sequence)) return;
  const Prefix prefix{*sequence.cache_key, std::span(sequence.tokens).first(num_tokens)};
  cache_.add(prefix, sequence.pages);
  if (with_snapshot && cache_.needs_snapshots()) cache_.add_snapshot(prefix, sequence.slot);
}

void Governor::reserve_pages(Sequence& sequence, int num_pages) {
  num_promised_pages_ += num_pages - sequence.num_reserved_pages;
  sequence.num_reserved_pages = num_pages;
}

void Governor::fill_pages(Sequence& sequence, int num_pages) {
  for (; std::ssize(sequence.pages) < num_pages; --num_promised_pages_) sequence.pages.push_back(take_page());
}

void Governor::release_pages(Sequence& sequence, int num_kept_pages) {
  for (; std::ssize(sequence.pages) > num_kept_pages; ++num_promised_pages_) {
    let_go(sequence.pages.back());
    sequence.pages.pop_back();
  }
  reserve_pages(sequence, num_kept_pages);
}

void Governor::evict_page() {
  cache_.evict_page([this](int32_t page) { return num_holders_[page] > 0; });
}

int32_t Governor::take_page() {
  while (!has_free_page()) evict_page();
  const int32_t page = caches_.pages.allocate();
  hold(page);
  return page;
}

void Governor::hold(int32_t page) {
  if (num_holders_[page]++ == 0) ++num_held_pages_;
}

void Governor::let_go(int32_t page) {
  if (--num_holders_[page] == 0) --num_held_pages_;
  caches_.pages.release(page);
}

void Governor::grow_ahead(int num_pages) {
  static_cast<void>(caches_.pages.can_hold(std::min(caches_.pages.num_used() + num_pages, caches_.pages.capacity())));
}

bool Governor::begin_import(int num_pages, int num_snapshots) {
  if (!is_caching_ || !has_room_for_pages(num_pages)) return false;
  StateItems& items = imported_.emplace();
  while (std::ssize(items.pages) < num_pages) items.pages.push_back(take_page());
  while (std::ssize(items.snapshots) < num_snapshots) {
    const std::optional<int> snapshot = cache_.allocate_snapshot();
    if (!snapshot) break;
    items.snapshots.push_back(*snapshot);
  }
  return true;
}

void Governor::finish_import(const Prefix& prefix, std::span<const int> snapshot_positions) {
  cache_.add(prefix, imported_->pages);
  const std::vector<int> snapshots = std::exchange(imported_->snapshots, {});
  for (size_t i = 0; i < snapshots.size(); ++i) {
    cache_.adopt_snapshot({prefix.key, prefix.tokens.first(snapshot_positions[i])}, snapshots[i]);
  }
  abandon_import();
}

bool Governor::abandon_import() {
  if (!imported_) return false;
  for (const int32_t page : imported_->pages) let_go(page);
  for (const int snapshot : imported_->snapshots) caches_.snapshots.release(snapshot);
  imported_.reset();
  return true;
}

// Pages alone are of no use to a recurrent model.
void Governor::set_caching(bool is_on) {
  is_caching_ = is_on && (!cache_.needs_snapshots() || caches_.snapshots.capacity() > 0);
  if (is_on) return;
  abandon_import();
  cache_.clear();
}

void Governor::shrink_pools(std::span<Sequence* const> sequences) {
  caches_.snapshots.shrink(0);
  const std::vector<int> new_slots = caches_.slots.shrink(0);
  const std::vector<int> new_pages = caches_.pages.shrink(num_promised_pages_);
  for (Sequence* sequence : sequences) {
    sequence->slot = new_slots[sequence->slot];
    for (int32_t& page : sequence->pages) {
      --num_holders_[page];
      page = new_pages[page];
      ++num_holders_[page];
    }
  }
}

}  // namespace outrider::engine
