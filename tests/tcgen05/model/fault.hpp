// The first thing that a thread block did wrong, in words.
#pragma once

#include <cstdint>

// One source serves both devices. On a GPU little is inlined, so that a kernel over it compiles
// quickly.
#ifdef __CUDA_ARCH__
#define MODEL_CALL inline __device__ __noinline__
#define MODEL_INLINE __device__ __forceinline__
#elif defined(__CUDACC__)
#define MODEL_CALL inline __device__
#define MODEL_INLINE __device__ __forceinline__
#else
#define MODEL_CALL inline
#define MODEL_INLINE inline
#endif

namespace tcgen05_model {

struct Fault {
  int raised;
  uint32_t length;
  char text[504];

  // True for the first caller alone, who then writes the text.
  MODEL_INLINE bool claim() {
#ifdef __CUDACC__
    return atomicExch(&raised, 1) == 0;
#else
    return raised++ == 0;
#endif
  }

  MODEL_CALL Fault& operator<<(const char* words) {
    while (*words != 0 && length + 1 < sizeof text) text[length++] = *words++;
    return *this;
  }

  MODEL_CALL Fault& operator<<(uint32_t number) {
    uint32_t power = 1;
    while (number / power >= 10) power *= 10;
    for (; power > 0 && length + 1 < sizeof text; power /= 10)
      text[length++] = static_cast<char>('0' + number / power % 10);
    return *this;
  }
};

}  // namespace tcgen05_model
