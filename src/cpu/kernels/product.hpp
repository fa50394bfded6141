// The register-blocked inner loop of every matrix product.
#pragma once

#include "cpu/simd/vectors.hpp"

namespace rapt::cpu {

// The registers that hold accumulators; the rest hold operands.
template <class S>
inline constexpr int kAccumulatorRegisters = S::Isa::kRegisters * 3 / 4;

// A product may pause for other work before every so many steps. With narrow vectors that costs
// more than it gains, so they pause only before the first.
inline constexpr int64_t kStepsBetweenPauses = 32;

template <class S>
RAPT_SHARED int32_t pauses_in(int64_t depth) {
  return S::kIsWide ? static_cast<int32_t>(ceil_div(depth, kStepsBetweenPauses)) : 1;
}

// Adds up left(step, row) * right(step, column) over `depth` steps, and hands each sum to
// finish(row, column, sum). The shorter side stays in registers while the other streams past it.
// With kEndsInHalf the last column's high lanes repeat its low half's last, and are not multiplied.
template <class S, int kRows, int kColumns, bool kEndsInHalf = false, class Left, class Right,
          class Finish, class Pause = std::nullptr_t>
RAPT_SHARED void multiply(int64_t depth, Left left, Right right, Finish finish,
                          Pause pause = nullptr) {
  using Vec = typename S::Vec;
  constexpr bool kHoldsLeft = kRows < kColumns;
  constexpr int kHeld = lesser(kRows, kColumns);
  constexpr int kStreamed = greater(kRows, kColumns);
  static_assert(!(kEndsInHalf && kHoldsLeft));
  constexpr bool kPauses = !std::is_null_pointer_v<Pause>;
  if constexpr (kPauses && !S::kIsWide) pause();
  Vec sums[kStreamed][kHeld];
  typename S::Half half_sums[kStreamed];
#pragma GCC unroll 32
  for (int index = 0; index < kStreamed * kHeld; ++index)
    sums[index / kHeld][index % kHeld] = Vec{};
#pragma GCC unroll 8
  for (auto& sum : half_sums) sum = typename S::Half{};

  const auto add_step = [&](int64_t step) RAPT_INLINED {
    Vec held[kHeld];
#pragma GCC unroll 8
    for (int near = 0; near < kHeld; ++near)
      held[near] = kHoldsLeft ? left(step, near) : right(step, near);
#pragma GCC unroll 8
    for (int far = 0; far < kStreamed; ++far) {
      const Vec streamed = kHoldsLeft ? right(step, far) : left(step, far);
#pragma GCC unroll 8
      for (int near = 0; near < kHeld - kEndsInHalf; ++near)
        sums[far][near] = S::add_product(streamed, held[near], sums[far][near]);
      if constexpr (kEndsInHalf)
        half_sums[far] =
            S::add_product(S::low_half(streamed), S::low_half(held[kHeld - 1]), half_sums[far]);
    }
  };
  if constexpr (!kPauses || !S::kIsWide) {
#pragma GCC unroll 4
    for (int64_t step = 0; step < depth; ++step) add_step(step);
  } else {
    for (int64_t step = 0; step < depth;) {
      pause();
      const int64_t end = lesser(step + kStepsBetweenPauses, depth);
#pragma GCC unroll 4
      for (; step < end; ++step) add_step(step);
    }
  }

#pragma GCC unroll 8
  for (int row = 0; row < kRows; ++row) {
    if constexpr (kEndsInHalf) sums[row][kHeld - 1] = S::extend(half_sums[row]);
#pragma GCC unroll 8
    for (int column = 0; column < kColumns; ++column)
      finish(row, column, kHoldsLeft ? sums[column][row] : sums[row][column]);
  }
}

}  // namespace rapt::cpu
