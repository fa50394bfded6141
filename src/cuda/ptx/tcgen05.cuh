// SM100's tensor memory and its asynchronous matmul. A whole, converged warp calls each of these.
#pragma once

#include "cuda/ptx/barrier.cuh"
#include "cuda/ptx/tcgen05_descriptors.hpp"

namespace rapt::cuda::ptx::tcgen05 {

// Takes all of tensor memory, and writes its address to shared memory.
RAPT_DEVICE void allocate(uint32_t& address) {
  asm volatile(
      "tcgen05.alloc.cta_group::1.sync.aligned.shared::cta.b32 [%0], %1;\n"
      "tcgen05.relinquish_alloc_permit.cta_group::1.sync.aligned;" ::"r"(shared_address(&address)),
      "n"(kColumns)
      : "memory");
}

RAPT_DEVICE void deallocate(uint32_t address) {
  asm volatile("tcgen05.dealloc.cta_group::1.sync.aligned.b32 %0, %1;" ::"r"(address), "n"(kColumns)
               : "memory");
}

#define RAPT_FOUR(kind, x, i) kind(x[i]), kind(x[i + 1]), kind(x[i + 2]), kind(x[i + 3])
#define RAPT_EIGHT(kind, x, i) RAPT_FOUR(kind, x, i), RAPT_FOUR(kind, x, i + 4)
#define RAPT_SIXTEEN(kind, x, i) RAPT_EIGHT(kind, x, i), RAPT_EIGHT(kind, x, i + 8)

// Each thread gets N columns of its own lane. They have arrived on return.
template <int N>
RAPT_DEVICE void load(float (&to)[N], uint32_t address) {
  static_assert(N == 16 || N % 32 == 0);
  if constexpr (N == 16) {
    asm volatile(
        "tcgen05.ld.sync.aligned.32x32b.x16.b32 {"
        "%0,%1,%2,%3,%4,%5,%6,%7,%8,%9,%10,%11,%12,%13,%14,%15}, [%16];"
        : RAPT_SIXTEEN("=f", to, 0)
        : "r"(address)
        : "memory");
  } else {
#pragma unroll
    for (int i = 0; i < N; i += 32)
      asm volatile(
          "tcgen05.ld.sync.aligned.32x32b.x32.b32 {"
          "%0,%1,%2,%3,%4,%5,%6,%7,%8,%9,%10,%11,%12,%13,%14,%15,"
          "%16,%17,%18,%19,%20,%21,%22,%23,%24,%25,%26,%27,%28,%29,%30,%31}, [%32];"
          : RAPT_SIXTEEN("=f", to, i), RAPT_SIXTEEN("=f", to, i + 16)
          : "r"(address + i)
          : "memory");
  }
  asm volatile("tcgen05.wait::ld.sync.aligned;" ::: "memory");
  hint::fence_operand(to);
}

// The reverse, which has ended only after wait_for_stores().
template <int N>
RAPT_DEVICE void store(uint32_t address, const uint32_t (&from)[N]) {
  static_assert(N == 8 || N == 16);
  if constexpr (N == 8)
    asm volatile(
        "tcgen05.st.sync.aligned.32x32b.x8.b32 [%0], {%1,%2,%3,%4,%5,%6,%7,%8};" ::"r"(address),
        RAPT_EIGHT("r", from, 0)
        : "memory");
  else
    asm volatile(
        "tcgen05.st.sync.aligned.32x32b.x16.b32 [%0], {"
        "%1,%2,%3,%4,%5,%6,%7,%8,%9,%10,%11,%12,%13,%14,%15,%16};" ::"r"(address),
        RAPT_SIXTEEN("r", from, 0)
        : "memory");
}

#undef RAPT_SIXTEEN
#undef RAPT_EIGHT
#undef RAPT_FOUR

RAPT_DEVICE void wait_for_stores() { asm volatile("tcgen05.wait::st.sync.aligned;" ::: "memory"); }

// A barrier orders accesses to tensor memory only between these two. commit() implies the first.
RAPT_DEVICE void fence_before_sync() {
  asm volatile("tcgen05.fence::before_thread_sync;" ::: "memory");
}

RAPT_DEVICE void fence_after_sync() {
  asm volatile("tcgen05.fence::after_thread_sync;" ::: "memory");
}

// One lane issues these, and elect.sync names the same one each time.
#define RAPT_ELECTED(set_up, instruction) \
  "{.reg .pred elected, adds; " set_up " elect.sync _|elected, -1;\n@elected " instruction ";}"
#define RAPT_MMA(rest) \
  RAPT_ELECTED("setp.ne.b32 adds, %4, 0;", "tcgen05.mma.cta_group::1.kind::" rest ", adds")

// One step of d = a * b, which `adds` to d or replaces it. Both operands are in shared memory.
RAPT_DEVICE void mma(uint32_t d, uint64_t a, uint64_t b, uint32_t instruction, bool adds) {
  asm volatile(RAPT_MMA("f16 [%0], %1, %2, %3")::"r"(d), "l"(a), "l"(b), "r"(instruction),
               "r"(int{adds})
               : "memory");
}

// The same with a in tensor memory.
RAPT_DEVICE void mma(uint32_t d, uint32_t a, uint64_t b, uint32_t instruction, bool adds) {
  asm volatile(RAPT_MMA("f16 [%0], [%1], %2, %3")::"r"(d), "r"(a), "l"(b), "r"(instruction),
               "r"(int{adds})
               : "memory");
}

// Both again for 8-bit elements, whose scales are in tensor memory.
RAPT_DEVICE void mma(uint32_t d, uint64_t a, uint64_t b, uint32_t instruction, bool adds,
                     uint32_t a_scales, uint32_t b_scales) {
  asm volatile(RAPT_MMA("mxf8f6f4.block_scale.block32 [%0], %1, %2, %3, [%5], [%6]")::"r"(d),
               "l"(a), "l"(b), "r"(instruction), "r"(int{adds}), "r"(a_scales), "r"(b_scales)
               : "memory");
}

RAPT_DEVICE void mma(uint32_t d, uint32_t a, uint64_t b, uint32_t instruction, bool adds,
                     uint32_t a_scales, uint32_t b_scales) {
  asm volatile(RAPT_MMA("mxf8f6f4.block_scale.block32 [%0], [%1], %2, %3, [%5], [%6]")::"r"(d),
               "r"(a), "l"(b), "r"(instruction), "r"(int{adds}), "r"(a_scales), "r"(b_scales)
               : "memory");
}

// Copies a tile of scales to each quarter of the lanes. A later mma needs no wait for it.
RAPT_DEVICE void copy_scales(uint32_t to, uint64_t from) {
  asm volatile(RAPT_ELECTED("", "tcgen05.cp.cta_group::1.32x128b.warpx4 [%0], %1")::"r"(to),
               "l"(from)
               : "memory");
}

// Arrives once, when all of the warp's earlier mma and copy_scales have ended.
RAPT_DEVICE void commit(Barrier& barrier) {
  asm volatile(
      RAPT_ELECTED("",
                   "tcgen05.commit.cta_group::1.mbarrier::arrive::one.shared::cluster.b64 [%0]")::
          "r"(barrier.address())
      : "memory");
}

#undef RAPT_MMA
#undef RAPT_ELECTED

}  // namespace rapt::cuda::ptx::tcgen05
