// Moving tiles into and out of shared memory on sm_80 and later.
#pragma once

#include "cuda/ptx/grid.cuh"

namespace rapt::cuda::ptx {

RAPT_DEVICE uint32_t shared_address(const void* pointer) {
  return static_cast<uint32_t>(__cvta_generic_to_shared(pointer));
}

// cp.async: copies 16 bytes, or writes zeros without reading.
RAPT_DEVICE void copy_async(uint32_t to, const void* from, bool read) {
  asm volatile("cp.async.cg.shared.global.L2::128B [%0], [%1], 16, %2;" ::"r"(to), "l"(from),
               "r"(read ? 16 : 0)
               : "memory");
}

RAPT_DEVICE void cp_async_commit() { asm volatile("cp.async.commit_group;" ::: "memory"); }

template <int PendingGroups>
RAPT_DEVICE void cp_async_wait() {
  asm volatile("cp.async.wait_group %0;" ::"n"(PendingGroups) : "memory");
}

RAPT_DEVICE uint32_t load_shared_16(uint32_t address) {
  uint32_t value;
  asm volatile("ld.shared.u16 %0, [%1];" : "=r"(value) : "r"(address) : "memory");
  return value;
}

RAPT_DEVICE uint2 load_shared_64(uint32_t address) {
  uint2 words;
  asm volatile("ld.shared.v2.b32 {%0,%1}, [%2];"
               : "=r"(words.x), "=r"(words.y)
               : "r"(address)
               : "memory");
  return words;
}

RAPT_DEVICE uint4 load_shared(uint32_t address) {
  uint4 chunk;
  asm volatile("ld.shared.v4.b32 {%0,%1,%2,%3}, [%4];"
               : "=r"(chunk.x), "=r"(chunk.y), "=r"(chunk.z), "=r"(chunk.w)
               : "r"(address)
               : "memory");
  return chunk;
}

RAPT_DEVICE void store_shared(uint32_t address, uint4 chunk) {
  asm volatile("st.shared.v4.b32 [%0], {%1,%2,%3,%4};" ::"r"(address), "r"(chunk.x), "r"(chunk.y),
               "r"(chunk.z), "r"(chunk.w)
               : "memory");
}

// Loads 2 or 4 words if `wanted`. The load is issued here, and nothing waits for it here.
template <int Words>
RAPT_DEVICE void load_words_if(bool wanted, uint32_t* to, const void* from) {
  if constexpr (Words == 2)
    asm volatile("{.reg .pred p; setp.ne.b32 p, %2, 0; @p ld.global.L2::128B.v2.b32 {%0,%1}, [%3];}"
                 : "+r"(to[0]), "+r"(to[1])
                 : "r"(int{wanted}), "l"(from));
  else
    asm volatile(
        "{.reg .pred p; setp.ne.b32 p, %4, 0; @p ld.global.L2::128B.v4.b32 {%0,%1,%2,%3}, [%5];}"
        : "+r"(to[0]), "+r"(to[1]), "+r"(to[2]), "+r"(to[3])
        : "r"(int{wanted}), "l"(from));
}

// The same for 2 words that are always wanted.
RAPT_DEVICE void load_words(uint32_t (&to)[2], const void* from) {
  asm volatile("ld.global.v2.b32 {%0,%1}, [%2];" : "=r"(to[0]), "=r"(to[1]) : "l"(from));
}

// The same for a byte, which is 0 if it is not wanted.
RAPT_DEVICE uint32_t load_byte_if(bool wanted, const void* from) {
  uint32_t byte = 0;
  asm volatile("{.reg .pred p; setp.ne.b32 p, %1, 0; @p ld.global.u8 %0, [%2];}"
               : "+r"(byte)
               : "r"(int{wanted}), "l"(from));
  return byte;
}

RAPT_DEVICE void store_if(bool wanted, void* to, const uint32_t (&words)[4]) {
  asm volatile(
      "{.reg .pred p; setp.ne.b32 p, %0, 0; @p st.global.v4.b32 [%1], {%2,%3,%4,%5};}" ::"r"(
          int{wanted}),
      "l"(to), "r"(words[0]), "r"(words[1]), "r"(words[2]), "r"(words[3]));
}

// ldmatrix: four 8x8 matrices of 16-bit elements. Each lane gives the address of one row.
RAPT_DEVICE void load_matrices(uint32_t* to, uint32_t row) {
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0,%1,%2,%3}, [%4];"
               : "=r"(to[0]), "=r"(to[1]), "=r"(to[2]), "=r"(to[3])
               : "r"(row)
               : "memory");
}

RAPT_DEVICE void load_matrices_transposed(uint32_t* to, uint32_t row) {
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0,%1,%2,%3}, [%4];"
               : "=r"(to[0]), "=r"(to[1]), "=r"(to[2]), "=r"(to[3])
               : "r"(row)
               : "memory");
}

}  // namespace rapt::cuda::ptx
