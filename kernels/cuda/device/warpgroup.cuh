// Tensor-core products of a warpgroup (four warps). Except on Hopper, each warp does its share by itself, at once.
//
// A product is sums[64][N] += A[64][16] * B[16][N], in FP16 with FP32 sums. Warp w holds rows 16w to 16w + 15. With
// g = lane / 4 and t = lane % 4, sums[4j + 2h + c] is row g + 8h, column 8j + 2t + c, and A's register 2j + h holds
// row g + 8h, columns 8j + 2t and 8j + 2t + 1.
#pragma once

#include <cstdint>

#include "kernels/cuda/device/warp_products.cuh"

namespace outrider::kernels::cuda {

inline constexpr int kWarpgroupThreads = 128;

// __syncthreads for the calling warpgroup, on barriers from 8 up.
__device__ __forceinline__ void sync_warpgroup() {
  asm volatile("bar.sync %0, %1;" ::"r"(8 + threadIdx.x / kWarpgroupThreads), "n"(kWarpgroupThreads) : "memory");
}

// Products run in the background: begin, issue some, commit them as a group, and wait before touching their registers.
__device__ __forceinline__ void begin_products() {
  if constexpr (target().is_hopper) asm volatile("wgmma.fence.sync.aligned;" ::: "memory");
}

__device__ __forceinline__ void commit_products() {
  if constexpr (target().is_hopper) asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory");
}

template <int kGroupsLeftRunning>
__device__ __forceinline__ void wait_products() {
  if constexpr (target().is_hopper)
    asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(kGroupsLeftRunning) : "memory");
}

// Keeps the compiler from moving arithmetic on these registers across a begin or a wait.
template <int kCount>
__device__ __forceinline__ void pin(float (&sums)[kCount]) {
#pragma unroll
  for (float& sum : sums) asm volatile("" : "+f"(sum)::"memory");
}

template <int kSteps>
__device__ __forceinline__ void pin(uint32_t (&operands)[kSteps][4]) {
#pragma unroll
  for (int i = 0; i < kSteps * 4; ++i) asm volatile("" : "+r"(operands[i / 4][i % 4])::"memory");
}

// Columns 16 * step to 16 * step + 15 of one product's sums, as the A operand of the next.
template <int kCount>
__device__ __forceinline__ void sums_to_operands(const float (&sums)[kCount], uint32_t (&operands)[kCount / 8][4]) {
#pragma unroll
  for (int i = 0; i < kCount / 2; ++i) operands[i / 4][i % 4] = pack_halves(sums[2 * i], sums[2 * i + 1]);
}

#if OUTRIDER_HOPPER

// clang-format off
#define OUTRIDER_NAMES_4 "%0,%1,%2,%3"
#define OUTRIDER_NAMES_8 OUTRIDER_NAMES_4 ",%4,%5,%6,%7"
#define OUTRIDER_NAMES_16 OUTRIDER_NAMES_8 ",%8,%9,%10,%11,%12,%13,%14,%15"
#define OUTRIDER_NAMES_32 OUTRIDER_NAMES_16 ",%16,%17,%18,%19,%20,%21,%22,%23,%24,%25,%26,%27,%28,%29,%30,%31"
#define OUTRIDER_NAMES_48 OUTRIDER_NAMES_32 ",%32,%33,%34,%35,%36,%37,%38,%39,%40,%41,%42,%43,%44,%45,%46,%47"
#define OUTRIDER_NAMES_64 OUTRIDER_NAMES_48 ",%48,%49,%50,%51,%52,%53,%54,%55,%56,%57,%58,%59,%60,%61,%62,%63"
#define OUTRIDER_NAMES_80 OUTRIDER_NAMES_64 ",%64,%65,%66,%67,%68,%69,%70,%71,%72,%73,%74,%75,%76,%77,%78,%79"
#define OUTRIDER_NAMES_96 OUTRIDER_NAMES_80 ",%80,%81,%82,%83,%84,%85,%86,%87,%88,%89,%90,%91,%92,%93,%94,%95"
#define OUTRIDER_NAMES_128 OUTRIDER_NAMES_96 ",%96,%97,%98,%99,%100,%101,%102,%103,%104,%105,%106,%107,%108,%109,%110,%111" \
  ",%112,%113,%114,%115,%116,%117,%118,%119,%120,%121,%122,%123,%124,%125,%126,%127"
#define OUTRIDER_SUMS_4(i) "+f"(sums[i]), "+f"(sums[(i) + 1]), "+f"(sums[(i) + 2]), "+f"(sums[(i) + 3])
#define OUTRIDER_SUMS_8(i) OUTRIDER_SUMS_4(i), OUTRIDER_SUMS_4((i) + 4)
#define OUTRIDER_SUMS_16(i) OUTRIDER_SUMS_8(i), OUTRIDER_SUMS_8((i) + 8)
#define OUTRIDER_SUMS_32(i) OUTRIDER_SUMS_16(i), OUTRIDER_SUMS_16((i) + 16)
#define OUTRIDER_SUMS_48(i) OUTRIDER_SUMS_32(i), OUTRIDER_SUMS_16((i) + 32)
#define OUTRIDER_SUMS_64(i) OUTRIDER_SUMS_32(i), OUTRIDER_SUMS_32((i) + 32)
#define OUTRIDER_SUMS_80(i) OUTRIDER_SUMS_64(i), OUTRIDER_SUMS_16((i) + 64)
#define OUTRIDER_SUMS_96(i) OUTRIDER_SUMS_64(i), OUTRIDER_SUMS_32((i) + 64)
#define OUTRIDER_SUMS_128(i) OUTRIDER_SUMS_64(i), OUTRIDER_SUMS_64((i) + 64)

// multiply(sums, a, b, accumulate), with A in registers, for N = 2 * kCount. Without `accumulate` it overwrites.
#define OUTRIDER_DEFINE_MULTIPLY(N, kCount, A, B, ACCUMULATE, ALONG)                                                   \
  template <SumAlong kAlong = SumAlong::kRows>                                                                         \
  __device__ __forceinline__ void multiply(float (&sums)[kCount], const uint32_t (&a)[4], SharedOperand b,             \
                                           bool accumulate = true) {                                                   \
    asm volatile("{\n.reg .pred p;\nsetp.ne.b32 p, " ACCUMULATE ", 0;\n"                                               \
                 "wgmma.mma_async.sync.aligned.m64n" #N "k16.f32.f16.f16 {" OUTRIDER_NAMES_##kCount "}, {" A "}, " B   \
                 ", p, 1, 1, " ALONG ";\n}"                                                                            \
                 : OUTRIDER_SUMS_##kCount(0)                                                                           \
                 : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b.descriptor()), "r"(int{accumulate}),              \
                   "n"(static_cast<int>(kAlong)));                                                                     \
  }
OUTRIDER_DEFINE_MULTIPLY(8, 4, "%4,%5,%6,%7", "%8", "%9", "%10")
OUTRIDER_DEFINE_MULTIPLY(16, 8, "%8,%9,%10,%11", "%12", "%13", "%14")
OUTRIDER_DEFINE_MULTIPLY(32, 16, "%16,%17,%18,%19", "%20", "%21", "%22")
OUTRIDER_DEFINE_MULTIPLY(64, 32, "%32,%33,%34,%35", "%36", "%37", "%38")
OUTRIDER_DEFINE_MULTIPLY(96, 48, "%48,%49,%50,%51", "%52", "%53", "%54")
OUTRIDER_DEFINE_MULTIPLY(128, 64, "%64,%65,%66,%67", "%68", "%69", "%70")
OUTRIDER_DEFINE_MULTIPLY(160, 80, "%80,%81,%82,%83", "%84", "%85", "%86")
OUTRIDER_DEFINE_MULTIPLY(192, 96, "%96,%97,%98,%99", "%100", "%101", "%102")
OUTRIDER_DEFINE_MULTIPLY(256, 128, "%128,%129,%130,%131", "%132", "%133", "%134")
// clang-format on

// sums = the dot products of tile a's rows with tile b's, over kWidth columns. The caller begins and commits.
template <int kWidth>
__device__ __forceinline__ void multiply_tiles(float (&sums)[32], SharedOperand a, SharedOperand b) {
#pragma unroll
  for (int step = 0; step < kWidth / 16; ++step) {
    asm volatile(
        "{\n.reg .pred p;\nsetp.ne.b32 p, %34, 0;\n"
        "wgmma.mma_async.sync.aligned.m64n64k16.f32.f16.f16 {" OUTRIDER_NAMES_32 "}, %32, %33, p, 1, 1, 0, 0;\n}"
        : OUTRIDER_SUMS_32(0)
        : "l"(a.columns(step).descriptor()), "l"(b.columns(step).descriptor()), "r"(step));
  }
}

#else

template <SumAlong kAlong = SumAlong::kRows, int kCount>
__device__ __forceinline__ void multiply(float (&sums)[kCount], const uint32_t (&a)[4], SharedOperand b,
                                         bool accumulate = true) {
#pragma unroll
  for (float& sum : sums) sum = accumulate ? sum : 0;
  accumulate_settled<kAlong>(sums, a, b);
}

template <int kWidth>
__device__ __forceinline__ void multiply_tiles(float (&sums)[32], SharedOperand a, SharedOperand b) {
#pragma unroll
  for (float& sum : sums) sum = 0;
#pragma unroll
  for (int step = 0; step < kWidth / 16; ++step) {
    uint32_t rows[4];
    load_blocks(rows, a.columns(step).address(threadIdx.x / 32 % 4 * 16 + threadIdx.x % 16, threadIdx.x % 32 / 16));
    accumulate(sums, rows, b.columns(step));
  }
  settle(sums);
}

#endif

}  // namespace outrider::kernels::cuda
