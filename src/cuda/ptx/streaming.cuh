// Loads and stores with a cache policy or a memory order of their own, and narrow loads.
#pragma once

#include "cuda/ptx/warp.cuh"

namespace rapt::cuda::ptx {

// Makes the L2 evict a line before those that were read without it.
RAPT_DEVICE uint64_t evict_first() {
#if __CUDA_ARCH__ == 900
  return 0x12F0'0000'0000'0000;  // what createpolicy gives, and ptxas would build for every load
#else
  uint64_t policy;
  asm("createpolicy.fractional.L2::evict_first.b64 %0, 1.0;" : "=l"(policy));
  return policy;
#endif
}

// load_words_if for what is read only once.
template <int Words>
RAPT_DEVICE void stream_words_if(bool wanted, uint32_t* to, const void* from) {
  if constexpr (Words == 2)
    asm volatile(
        "{.reg .pred p; setp.ne.b32 p, %2, 0;"
        " @p ld.global.L2::cache_hint.L2::128B.v2.b32 {%0,%1}, [%3], %4;}"
        : "+r"(to[0]), "+r"(to[1])
        : "r"(int{wanted}), "l"(from), "l"(evict_first()));
  else
    asm volatile(
        "{.reg .pred p; setp.ne.b32 p, %4, 0;"
        " @p ld.global.L2::cache_hint.L2::128B.v4.b32 {%0,%1,%2,%3}, [%5], %6;}"
        : "+r"(to[0]), "+r"(to[1]), "+r"(to[2]), "+r"(to[3])
        : "r"(int{wanted}), "l"(from), "l"(evict_first()));
}

// copy_async likewise.
RAPT_DEVICE void stream_async(uint32_t to, const void* from, bool read) {
  asm volatile(
      "cp.async.cg.shared.global.L2::cache_hint.L2::128B [%0], [%1], 16, %2, %3;" ::"r"(to),
      "l"(from), "r"(read ? 16 : 0), "l"(evict_first())
      : "memory");
}

// 16 or 32 bits, which are zeros if they are not wanted. It takes no branch.
template <class Bits>
RAPT_DEVICE uint32_t load_bits_if(bool wanted, const Bits* from) {
  uint32_t bits = 0;
  asm volatile("{.reg .pred p; setp.ne.b32 p, %1, 0; @p ld.global.u%3 %0, [%2];}"
               : "+r"(bits)
               : "r"(int{wanted}), "l"(from), "n"(8 * sizeof(Bits)));
  return bits;
}

// cp.async of 4, 8 or 16 bytes, of which only the first `read` are read. The rest are zeros. Only
// the widest can pass the L1 by.
template <int Bytes>
RAPT_DEVICE void copy_part_async(uint32_t to, const void* from, int read) {
  if constexpr (Bytes == 16)
    asm volatile("cp.async.cg.shared.global.L2::128B [%0], [%1], 16, %2;" ::"r"(to), "l"(from),
                 "r"(read)
                 : "memory");
  else
    asm volatile("cp.async.ca.shared.global [%0], [%1], %2, %3;" ::"r"(to), "l"(from), "n"(Bytes),
                 "r"(read)
                 : "memory");
}

// Relaxed accesses, which may race with those of other CTAs. Each float is read or written whole.
RAPT_DEVICE void store_relaxed(float2* to, float2 pair) {
  asm volatile("st.relaxed.gpu.global.v2.f32 [%0], {%1,%2};" ::"l"(to), "f"(pair.x), "f"(pair.y)
               : "memory");
}

RAPT_DEVICE void store_relaxed(float4* to, float4 vec) {
  asm volatile("st.relaxed.gpu.global.v4.f32 [%0], {%1,%2,%3,%4};" ::"l"(to), "f"(vec.x),
               "f"(vec.y), "f"(vec.z), "f"(vec.w)
               : "memory");
}

RAPT_DEVICE float2 load_relaxed(const float2* from) {
  float2 pair;
  asm volatile("ld.relaxed.gpu.global.v2.f32 {%0,%1}, [%2];"
               : "=f"(pair.x), "=f"(pair.y)
               : "l"(from)
               : "memory");
  return pair;
}

RAPT_DEVICE float4 load_relaxed(const float4* from) {
  float4 vec;
  asm volatile("ld.relaxed.gpu.global.v4.f32 {%0,%1,%2,%3}, [%4];"
               : "=f"(vec.x), "=f"(vec.y), "=f"(vec.z), "=f"(vec.w)
               : "l"(from)
               : "memory");
  return vec;
}

RAPT_DEVICE void fence_gpu() { asm volatile("fence.acq_rel.gpu;" ::: "memory"); }

}  // namespace rapt::cuda::ptx
