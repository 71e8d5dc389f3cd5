// Finding the best tokens of a row of logits with one block, without sorting the row.
#pragma once

#include "kernels/cuda/device/math.cuh"
#include "kernels/sampling.h"

namespace outrider::kernels::cuda {

// A token and its logit as one number; a larger key ranks higher, no two are equal, and none is 0.
using RankKey = unsigned long long;

__device__ __forceinline__ RankKey rank_key(float logit, TokenId token) {
  return RankKey{ordered_bits(logit)} << 32 | ~static_cast<uint32_t>(token);
}
__device__ __forceinline__ float key_logit(RankKey key) { return from_ordered_bits(key >> 32); }
__device__ __forceinline__ TokenId key_token(RankKey key) { return ~static_cast<uint32_t>(key); }

__device__ __forceinline__ RankKey warp_best(RankKey key) {
  const uint32_t high = warp_max(key >> 32);
  return RankKey{high} << 32 | warp_max((key >> 32) == high ? static_cast<uint32_t>(key) : 0);
}

// Calls visit(key) for every `stride`-th token from `first` on, with kBatch loads in flight.
template <int kBatch, typename Visit>
__device__ __forceinline__ void visit_strided(const float* logits, int vocab_size, int first, int stride, Visit visit) {
  for (; first < vocab_size; first += kBatch * stride) {
    float batch[kBatch];
#pragma unroll
    for (int i = 0; i < kBatch; ++i) batch[i] = logits[min(first + i * stride, vocab_size - 1)];
#pragma unroll
    for (int i = 0; i < kBatch; ++i) {
      if (first + i * stride < vocab_size) visit(rank_key(batch[i], first + i * stride));
    }
  }
}

// A row is dealt into slices 32 tokens at a time, because likely tokens tend to have neighbouring ids. The best k
// tokens all lie in the k slices with the best maxima, which an earlier kernel finds with the whole card.
inline constexpr int kNumSlices = 1024;
inline constexpr int kSliceStride = kNumSlices * 32;
inline constexpr int kSliceBatch = 8;  // covers the largest vocabularies

inline constexpr int kSliceThreads = 256;

// For a grid of rows by kSliceStride / kSliceThreads blocks, with a warp for each slice. The maxima are stored so that
// neighbouring slices go to different warps of a RowRanker.
__device__ __forceinline__ void find_slice_best(const float* logits, int vocab_size, RankKey* slice_best) {
  const int first = blockIdx.y * kSliceThreads + threadIdx.x;
  RankKey best = 0;
  visit_strided<kSliceBatch>(logits, vocab_size, first, kSliceStride, [&](RankKey key) { best = max(best, key); });
  best = warp_best(best);
  const int slice = first / 32;
  if (threadIdx.x % 32 == 0) slice_best[slice % 32 * 32 + slice / 32] = best;
}

inline constexpr int kRankThreads = kNumSlices;
inline constexpr int kMaxRanked = kMaxTopLogprobs;

struct RankShared {
  RankKey ranked[kMaxRanked];
  RankKey leaders[2 * kMaxRanked];  // the best few slices of each warp
  RankKey candidates[kRankThreads];
  int good_slices[kNumSlices];  // by their first tokens
  uint32_t histogram[256][32];  // a column for each lane, so that equal digits do not collide
  uint32_t bin_totals[256];
  RankKey warp_keys[32];
  float warp_sums[32];
  RankKey prefix;
  RankKey floor;
  int num_good_slices;
  int num_candidates;
};

// Every thread of the block makes the same calls.
class RowRanker {
 public:
  __device__ RowRanker(const float* logits, int vocab_size, const RankKey* slice_best, RankShared& shared)
      : logits_(logits), vocab_size_(vocab_size), shared_(shared), own_slice_best_(slice_best[threadIdx.x]) {
    best_ = block_best(own_slice_best_);
  }

  __device__ RankKey best() const { return best_; }

  __device__ RankKey block_best(RankKey key) const {
    key = warp_best(key);
    __syncthreads();
    if (threadIdx.x % 32 == 0) shared_.warp_keys[threadIdx.x / 32] = key;
    __syncthreads();
    return warp_best(shared_.warp_keys[threadIdx.x % 32]);
  }

  // Calls visit(key) for this thread's share of the row.
  template <typename Visit>
  __device__ __forceinline__ void for_each(Visit visit) const {
    visit_strided<16>(logits_, vocab_size_, threadIdx.x, kRankThreads, visit);
  }

  // The sum of exp(logit - best) over the keys from `floor` up.
  __device__ float mass_from(RankKey floor) const {
    float mass = 0;
    for_each([&](RankKey key) { mass += key >= floor ? relative_mass(key) : 0; });
    __syncthreads();
    return block_sum(mass, shared_.warp_sums);
  }

  __device__ float relative_mass(RankKey key) const {
    return key >> 32 == best_ >> 32 ? 1 : expf(key_logit(key) - key_logit(best_));
  }

  // The highest key such that the weights of the keys from it up sum to `target`, found a byte at a time. The weights
  // are integers, so the order of addition does not matter; their sum must fit 32 bits.
  template <typename Weight>
  __device__ RankKey find_floor(uint32_t target, Weight weight) const {
    RankKey prefix = 0;
    for (int shift = 56; shift >= 0; shift -= 8) {
      for (int i = threadIdx.x; i < 256 * 32; i += kRankThreads) shared_.histogram[i / 32][i % 32] = 0;
      __syncthreads();
      for_each([&](RankKey key) {
        if ((key ^ prefix) >> shift < 256)
          atomicAdd(&shared_.histogram[(key >> shift) & 255][threadIdx.x % 32], weight(key));
      });
      __syncthreads();
      if (threadIdx.x < 256) {
        uint32_t total = 0;
        for (int i = 0; i < 32; ++i) total += shared_.histogram[threadIdx.x][(i + threadIdx.x) % 32];
        shared_.bin_totals[threadIdx.x] = total;
      }
      __syncthreads();
      if (threadIdx.x == 0) {
        int digit = 255;
        for (; digit > 0 && shared_.bin_totals[digit] < target; --digit) target -= shared_.bin_totals[digit];
        shared_.prefix = prefix | RankKey(digit) << shift;
      }
      __syncthreads();
      prefix = shared_.prefix;
    }
    return prefix;
  }

  __device__ RankKey find_kth(int k) const {
    return find_floor(k, [](RankKey) { return 1U; });
  }

  // The best `count` keys, best first. `count` is from 1 to kMaxRanked, and no more than the row has.
  __device__ const RankKey* rank_best(int count) const {
    if (count <= num_ranked_) return shared_.ranked;
    num_ranked_ = count;
    RankKey floor = find_good_slices(count);
    const auto collect = [&](RankKey key) {
      if (key < floor) return;
      const int index = atomicAdd(&shared_.num_candidates, 1);
      if (index < kRankThreads) shared_.candidates[index] = key;
    };
    for (int i = threadIdx.x / 32; i < shared_.num_good_slices; i += 32) {
      visit_strided<kSliceBatch>(logits_, vocab_size_, shared_.good_slices[i] + threadIdx.x % 32, kSliceStride,
                                 collect);
    }
    __syncthreads();
    if (shared_.num_candidates > kRankThreads) {
      floor = find_kth(count);
      if (threadIdx.x == 0) shared_.num_candidates = 0;
      __syncthreads();
      for_each(collect);
      __syncthreads();
    }
    rank_all(shared_.candidates, shared_.num_candidates, [&](int rank, RankKey key) {
      if (rank < count) shared_.ranked[rank] = key;
    });
    __syncthreads();
    return shared_.ranked;
  }

 private:
  // A warp for each key calls place(how many keys beat it, key).
  template <typename Place>
  __device__ __forceinline__ static void rank_all(const RankKey* keys, int num_keys, Place place) {
#pragma unroll 1
    for (int i = threadIdx.x / 32; i < num_keys; i += 32) {
      const RankKey key = keys[i];
      int rank = 0;
#pragma unroll 1
      for (int first = 0; first < num_keys; first += 32) {
        const int other = first + threadIdx.x % 32;
        rank += __popc(__ballot_sync(kAllLanes, other < num_keys && keys[other] > key));
      }
      if (threadIdx.x % 32 == 0) place(rank, key);
    }
  }

  // Returns a floor that `count` keys reach and few more, and lists the slices that reach it. With fewer occupied
  // slices than `count`, it is 0.
  __device__ __forceinline__ RankKey find_good_slices(int count) const {
    const int leaders_per_warp = (count + 15) / 16;
    RankKey own = own_slice_best_;
#pragma unroll 1
    for (int i = 0; i < leaders_per_warp; ++i) {
      const RankKey leader = warp_best(own);
      if (threadIdx.x % 32 == 0) shared_.leaders[i * 32 + threadIdx.x / 32] = leader;
      if (own == leader) own = 0;
    }
    if (threadIdx.x == 0) shared_.floor = shared_.num_good_slices = 0;
    __syncthreads();
    rank_all(shared_.leaders, leaders_per_warp * 32, [&](int rank, RankKey key) {
      if (rank == count - 1) shared_.floor = key;
    });
    if (threadIdx.x == 0) shared_.num_candidates = 0;
    __syncthreads();
    const RankKey floor = shared_.floor;
    if (own_slice_best_ != 0 && own_slice_best_ >= floor) {
      shared_.good_slices[atomicAdd(&shared_.num_good_slices, 1)] = key_token(own_slice_best_) % kSliceStride / 32 * 32;
    }
    __syncthreads();
    return floor;
  }

  const float* logits_;
  int vocab_size_;
  RankShared& shared_;
  RankKey own_slice_best_;
  RankKey best_;
  mutable int num_ranked_ = 0;
};

}  // namespace outrider::kernels::cuda
