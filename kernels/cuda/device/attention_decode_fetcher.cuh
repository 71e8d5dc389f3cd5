// The decode kernel's shared memory, its tasks, and the warp that brings it their pages.
#pragma once

#include "kernels/cuda/device/attention_params.cuh"
#include "kernels/cuda/device/ring.cuh"

namespace outrider::kernels::cuda {

inline constexpr int kDecodeWarps = 16;  // that compute
inline constexpr int kDecodeThreads = kDecodeWarps * 32;

struct alignas(8) HeadPlan {
  int token;    // within the run
  int partial;  // where a query's result goes
};

// Rows are padded so that those which are read together lie in different banks.
template <int kHead, int kQueries>
struct DecodeShared {
  static constexpr int kTileBytes = kTileRows * kHead * 2;
  static constexpr int kRows = kQueries < kShortAttentionRows ? 2 : kMaxShortRunRows;
  static constexpr int kSlots = kHead < 256 ? 8 : kQueries < kShortAttentionRows ? 6 : 4;
  // The item's queries, and after them a key and a value for each of the run's rows.
  static constexpr int kMaxHeads = kQueries + 2 * kRows;

  struct Preparing {
    float2 turns[kRows][kHead / 2];
    float unturned[kDecodeWarps][kHead];
  };
  struct Attending {
    float scores[kQueries][kPageTokens + 4];
    __half weights[kQueries][kPageTokens + 8];
    float shrinks[kQueries];
  };

  std::byte slots[kSlots][kTileBytes];
  __half heads[kMaxHeads][kHead + 8];
  union {
    Preparing preparing;
    Attending attending;
  };
  alignas(16) float norms[2][kHead];  // the queries' weights, and the keys'
  HeadPlan plans[kMaxHeads];
  std::byte* sources[kSlots];  // of the tile in each slot
  alignas(16) uint64_t barriers[kSlots][2];

  __device__ __forceinline__ Ring ring() const { return {shared_address(barriers), kSlots}; }
};

// Skips what lies before the window of the run's first row.
__device__ __forceinline__ int first_page_seen(const AttentionOp& op, const AttentionItem& item) {
  if (op.window == 0) return item.first_page;
  const int num_skipped = (item.first_position - op.window + 1) / kPageTokens - item.first_page;
  return item.first_page + round_up(max(num_skipped, 0), item.page_step);
}

// Runs ahead of the computing warps, through all of the block's tasks. Each page is its keys' tile and then its
// values'.
template <int kHead, int kQueries>
class DecodeFetcher {
  using Shared = DecodeShared<kHead, kQueries>;
  static constexpr int kMaxTilesOnTheirWay = 3;  // more would delay the heads, which the first tile waits for

 public:
  __device__ __forceinline__ DecodeFetcher(const AttentionParams& p, Shared& shared)
      : p_(p), shared_(shared), ring_(shared.ring()), landing_(shared.ring()) {
    fence_async_shared();
  }

  // Each lane looks up one of the next 32 pages.
  __device__ __forceinline__ void fetch(const AttentionItem& item) {
    const int lane = threadIdx.x % 32;
#pragma unroll 1
    for (int first = first_page_seen(p_.op, item); first < item.end_page; first += 32 * item.page_step) {
      const int page = first + lane * item.page_step;
      const bool has_page = page < item.end_page;
      std::byte* source = !has_page               ? nullptr
                          : p_.num_ring_pages > 0 ? p_.ring_page(item.page_table, page)
                                                  : p_.pool_item(p_.plan.pages[item.page_table + page]);
      // An op that writes the cache puts the new rows into the tiles itself.
      const uint32_t unwritten =
          __ballot_sync(kAllLanes, p_.op.reads_only && page >= item.first_position / kPageTokens);
      const int num_tiles = 2 * __popc(__ballot_sync(kAllLanes, has_page));
#pragma unroll 1
      for (int tile = 0; tile < num_tiles; ++tile, ring_.advance()) {
        if ((unwritten >> tile / 2 & 1) != 0) wait_for_inputs(nullptr);
        if (++num_fetched_ > kMaxTilesOnTheirWay) {
          landing_.wait_filled();
          landing_.advance();
        }
        ring_.wait_emptied();
        if (num_fetched_ > Shared::kSlots) fence_async_shared();  // new rows may have been put there
        if (lane == tile / 2) load_tile(source + p_.page.offset_of(blockIdx.x, tile % 2 == 1, 0));
        __syncwarp();
      }
    }
  }

 private:
  __device__ __forceinline__ void load_tile(std::byte* source) const {
    constexpr int kBytes = Shared::kTileBytes;
    shared_.sources[ring_.index] = source;
    barrier_expect(ring_.filled(), kBytes);
    bulk_copy(shared_address(shared_.slots[ring_.index]), source, kBytes, ring_.filled(),
              cache_policy(/*read_once=*/true));
  }

  const AttentionParams& p_;
  Shared& shared_;
  Ring ring_;
  Ring landing_;
  int num_fetched_ = 0;
};

}  // namespace outrider::kernels::cuda
