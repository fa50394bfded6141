// Hopper's asynchronous warpgroup matmul.
#pragma once

#include "core/formats/elements.hpp"
#include "cuda/ptx/hints.cuh"

namespace rapt::cuda::ptx {

// The descriptor of a matrix in shared memory. The matrix is a row of TMA boxes, whose own rows are
// Span bytes and have the swizzle of that size. Addresses and strides count in 16 bytes.
template <int Span>
class Descriptor {
 public:
  // `box_bytes` steps from box to box, and matters only to a transposed operand.
  RAPT_DEVICE Descriptor(uint32_t address, uint32_t box_bytes)
      : low_(warp_uniform(low_word(address, box_bytes))) {}

  // Where the compiler can see for itself that the address is warp-uniform.
  static RAPT_DEVICE Descriptor of_uniform(uint32_t address, uint32_t box_bytes) {
    return Descriptor(low_word(address, box_bytes));
  }

  RAPT_DEVICE uint64_t at(uint32_t byte) const {
    constexpr uint64_t kEightRowsApart = uint64_t{8 * Span >> 4} << 32;
    constexpr uint64_t kSwizzle = uint64_t{Span == 128 ? 1 : 2} << 62;
    return kSwizzle | kEightRowsApart | (low_ + (byte >> 4));
  }

 private:
  RAPT_DEVICE explicit Descriptor(uint32_t low) : low_(low) {}

  static RAPT_DEVICE uint32_t low_word(uint32_t address, uint32_t box_bytes) {
    return address >> 4 | box_bytes >> 4 << 16;
  }

  uint32_t low_;
};

RAPT_DEVICE void wgmma_fence() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
RAPT_DEVICE void wgmma_commit() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }

template <int PendingGroups>
RAPT_DEVICE void wgmma_wait() {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(PendingGroups) : "memory");
}

// An asm statement must spell out each accumulator register, so each width has its own lists.
// clang-format off
#define RAPT_NAMES_32 "%0,%1,%2,%3,%4,%5,%6,%7,%8,%9,%10,%11,%12,%13,%14,%15,%16,%17,%18,%19,%20,%21,%22,%23,%24,%25,%26,%27,%28,%29,%30,%31"
#define RAPT_NAMES_40 RAPT_NAMES_32 ",%32,%33,%34,%35,%36,%37,%38,%39"
#define RAPT_NAMES_48 RAPT_NAMES_40 ",%40,%41,%42,%43,%44,%45,%46,%47"
#define RAPT_NAMES_64 RAPT_NAMES_48 ",%48,%49,%50,%51,%52,%53,%54,%55,%56,%57,%58,%59,%60,%61,%62,%63"
#define RAPT_NAMES_88 RAPT_NAMES_64 ",%64,%65,%66,%67,%68,%69,%70,%71,%72,%73,%74,%75,%76,%77,%78,%79,%80,%81,%82,%83,%84,%85,%86,%87"
#define RAPT_NAMES_96 RAPT_NAMES_88 ",%88,%89,%90,%91,%92,%93,%94,%95"
#define RAPT_NAMES_128 RAPT_NAMES_96 ",%96,%97,%98,%99,%100,%101,%102,%103,%104,%105,%106,%107,%108,%109,%110,%111,%112,%113,%114,%115,%116,%117,%118,%119,%120,%121,%122,%123,%124,%125,%126,%127"

#define RAPT_EIGHT(i) "+f"(d[i]), "+f"(d[i + 1]), "+f"(d[i + 2]), "+f"(d[i + 3]), "+f"(d[i + 4]), "+f"(d[i + 5]), "+f"(d[i + 6]), "+f"(d[i + 7])
#define RAPT_ACCUM_32 RAPT_EIGHT(0), RAPT_EIGHT(8), RAPT_EIGHT(16), RAPT_EIGHT(24)
#define RAPT_ACCUM_40 RAPT_ACCUM_32, RAPT_EIGHT(32)
#define RAPT_ACCUM_48 RAPT_ACCUM_40, RAPT_EIGHT(40)
#define RAPT_ACCUM_64 RAPT_ACCUM_48, RAPT_EIGHT(48), RAPT_EIGHT(56)
#define RAPT_ACCUM_88 RAPT_ACCUM_64, RAPT_EIGHT(64), RAPT_EIGHT(72), RAPT_EIGHT(80)
#define RAPT_ACCUM_96 RAPT_ACCUM_88, RAPT_EIGHT(88)
#define RAPT_ACCUM_128 RAPT_ACCUM_96, RAPT_EIGHT(96), RAPT_EIGHT(104), RAPT_EIGHT(112), RAPT_EIGHT(120)

#define RAPT_WGMMA_OF(k, type, width, accum, operands, ...)                                     \
  asm volatile("{.reg .pred add; setp.ne.b32 add, %" #accum ", 0;\n"                            \
               "wgmma.mma_async.sync.aligned.m64n" #width "k" #k ".f32." type "." type         \
               " {" RAPT_NAMES_##accum "}, " operands ";}"                                      \
               : RAPT_ACCUM_##accum : "r"(int{add}), __VA_ARGS__)
// Only 16-bit operands have flags for transposing.
#define RAPT_WGMMA(width, accum, operands, flags, ...)                                          \
  if constexpr (E == core::Element::bf16)                                                      \
    RAPT_WGMMA_OF(16, "bf16", width, accum, operands flags, __VA_ARGS__);                       \
  else if constexpr (E == core::Element::f16)                                                  \
    RAPT_WGMMA_OF(16, "f16", width, accum, operands flags, __VA_ARGS__);                        \
  else                                                                                         \
    RAPT_WGMMA_OF(32, "e4m3", width, accum, operands, __VA_ARGS__)

// d (64 x width) = a (64 rows of 32 bytes) * b, plus d if `add`. a is a descriptor or four registers.
#define RAPT_DEFINE_WGMMA(width, accum, n1, n2, n3, n4, n5, n6)                                 \
  template <core::Element E>                                                                   \
  RAPT_DEVICE void wgmma(float (&d)[accum], uint64_t a, uint64_t b, bool add) {                 \
    RAPT_WGMMA(width, accum, "%" #n1 ", %" #n2 ", add, 1, 1", ", 0, 0", "l"(a), "l"(b));        \
  }                                                                                            \
  template <core::Element E, bool TransposeB = false>                                          \
  RAPT_DEVICE void wgmma(float (&d)[accum], const uint32_t* a, uint64_t b, bool add) {          \
    RAPT_WGMMA(width, accum,                                                                    \
               "{%" #n1 ",%" #n2 ",%" #n3 ",%" #n4 "}, %" #n5 ", add, 1, 1", ", %" #n6,        \
               "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b), "n"(int{TransposeB}));      \
  }

RAPT_DEFINE_WGMMA(64, 32, 33, 34, 35, 36, 37, 38)
RAPT_DEFINE_WGMMA(80, 40, 41, 42, 43, 44, 45, 46)
RAPT_DEFINE_WGMMA(96, 48, 49, 50, 51, 52, 53, 54)
RAPT_DEFINE_WGMMA(128, 64, 65, 66, 67, 68, 69, 70)
RAPT_DEFINE_WGMMA(176, 88, 89, 90, 91, 92, 93, 94)
RAPT_DEFINE_WGMMA(192, 96, 97, 98, 99, 100, 101, 102)
RAPT_DEFINE_WGMMA(256, 128, 129, 130, 131, 132, 133, 134)
// clang-format on

}  // namespace rapt::cuda::ptx
