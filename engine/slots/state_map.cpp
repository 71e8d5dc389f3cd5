#include "engine/slots/state_map.h"

#include <algorithm>
#include <utility>

#include "engine/concat.h"
#include "engine/slots/limits.h"

namespace outrider::engine {

StateMap::StateMap(const StatePools& pools, const ModelIdentity& identity)
    : page_places_(list_places(pools.caches.pages.storage(), pools.sites, std::nullopt, identity)),
      snapshot_places_(list_places(pools.caches.snapshots.storage(), pools.sites, pools.delta_net, identity)) {}

// Nothing of -c or -np is in a tag. A layer keeps its number on either site, with or without a drafter.
std::vector<StateMap::Place> StateMap::list_places(const PoolStorage& pool, Sites sites,
                                                   const std::optional<kernels::DeltaNetShape>& delta_net,
                                                   const ModelIdentity& identity) {
  const PoolLayout& layout = pool.layout();
  std::vector<Place> places;
  for (int layer = 0; layer < layout.first_draft_layer() + layout.num_draft_layers; ++layer) {
    const bool is_on_host = layer < layout.num_host_layers;
    const size_t layer_bytes =
        is_on_host ? layout.host_layer_bytes : layout.layer_offset(layer + 1) - layout.layer_offset(layer);
    if (layer_bytes == 0) continue;
    kernels::Backend& backend = is_on_host ? *sites.host : sites.main;
    Place& place =
        places.emplace_back(Place{.backend = &backend, .view = pool.view(layer), .ranges = {{0, layer_bytes}}});
    Hasher tag;
    tag.add(std::as_bytes(std::span(identity.mathematics)));
    tag.add(concat(kernels::kStateLayoutVersion, ' ', kernels::kPageTokens, ' ', backend.info().backend, ' ', layer));
    if (layer >= layout.first_draft_layer()) {
      tag.add(std::as_bytes(std::span(identity.drafter)));
    } else if (const auto* lasting = dynamic_cast<const kernels::LastingState*>(&backend); delta_net && lasting) {
      place.ranges = lasting->lasting_ranges(*delta_net);
    } else if (delta_net) {
      tag.add(concat(' ', delta_net->max_drafts));
    }
    place.part.tag = tag.digest();
    for (const kernels::StateRange& range : place.ranges) place.part.num_bytes += range.num_bytes;
  }
  return places;
}

void StateMap::describe(SlotHeader& header) const {
  for (const Place& place : page_places_) header.page_parts.push_back(place.part);
  for (const Place& place : snapshot_places_) header.snapshot_parts.push_back(place.part);
}

bool StateMap::can_use(const SlotHeader& header) const {
  const auto has_all = [](std::span<const StatePart> parts, std::span<const Place> places) {
    return std::ranges::all_of(places, [&](const Place& place) { return std::ranges::count(parts, place.part) > 0; });
  };
  return header.num_state_tokens > 0 && header.num_pages == pages_for(header.num_state_tokens) &&
         (snapshot_places_.empty() || !header.snapshot_positions.empty()) && has_all(header.page_parts, page_places_) &&
         has_all(header.snapshot_parts, snapshot_places_);
}

std::vector<StateMap::Stretch> StateMap::list_stretches(std::span<const StatePart> parts, bool is_snapshot) const {
  const std::vector<Place>& places = is_snapshot ? snapshot_places_ : page_places_;
  std::vector<Stretch> stretches;
  for (const StatePart& part : parts) {
    const auto place = std::ranges::find(places, part, &Place::part);
    if (place == places.end()) {
      stretches.push_back({.range = {0, part.num_bytes}});
      continue;
    }
    for (const kernels::StateRange& range : place->ranges) stretches.push_back({&*place, is_snapshot, 0, range});
  }
  return stretches;
}

bool StateMap::for_each_batch(const SlotHeader& header, const std::function<bool(const Batch&)>& move) const {
  Batch batch;
  const auto add = [&](Stretch stretch) {
    for (kernels::StateRange rest = stretch.range; rest.num_bytes > 0;) {
      stretch.range = {rest.offset, std::min(rest.num_bytes, kSlotBatchBytes - batch.num_bytes)};
      rest = {rest.offset + stretch.range.num_bytes, rest.num_bytes - stretch.range.num_bytes};
      batch.stretches.push_back(stretch);
      batch.num_bytes += stretch.range.num_bytes;
      if (batch.num_bytes == kSlotBatchBytes && !move(std::exchange(batch, {}))) return false;
    }
    return true;
  };
  const auto add_items = [&](std::vector<Stretch> stretches, int num_items) {
    for (int index = 0; index < num_items; ++index) {
      for (Stretch& stretch : stretches) stretch.index = index;
      if (!std::ranges::all_of(stretches, add)) return false;
    }
    return true;
  };
  return add_items(list_stretches(header.page_parts, /*is_snapshot=*/false), header.num_pages) &&
         add_items(list_stretches(header.snapshot_parts, /*is_snapshot=*/true),
                   static_cast<int>(header.snapshot_positions.size())) &&
         (batch.num_bytes == 0 || move(batch));
}

std::byte* StateMap::address_of(const Stretch& stretch, const StateItems& items) {
  if (stretch.place == nullptr) return nullptr;
  const int item = stretch.is_snapshot ? items.snapshots.at(stretch.index) : items.pages.at(stretch.index);
  const kernels::PoolView& view = stretch.place->view;
  return item < 0 ? nullptr : view.base + item * view.stride_bytes + stretch.range.offset;
}

void StateMap::download(const Batch& batch, const StateItems& items, std::span<std::byte> bytes) {
  for (const Stretch& stretch : batch.stretches) {
    if (const std::byte* address = address_of(stretch, items)) {
      stretch.place->backend->download(bytes.first(stretch.range.num_bytes), address);
    }
    bytes = bytes.subspan(stretch.range.num_bytes);
  }
}

void StateMap::upload(const Batch& batch, const StateItems& items, std::span<const std::byte> bytes) {
  for (const Stretch& stretch : batch.stretches) {
    if (std::byte* address = address_of(stretch, items)) {
      stretch.place->backend->upload(address, bytes.first(stretch.range.num_bytes));
    }
    bytes = bytes.subspan(stretch.range.num_bytes);
  }
}

}  // namespace outrider::engine
