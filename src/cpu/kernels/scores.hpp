// The steps of core::RowScorer in vectors, whichever way the lanes run.
#pragma once

#include "core/problem.hpp"
#include "cpu/simd/math.hpp"

namespace rapt::cpu {

// Applies the softcap to `count` scaled scores, a whole number of vectors.
template <class S>
void cap_scores(const core::Problem& problem, typename S::Real* scores, int64_t count) {
  const auto cap = static_cast<typename S::Real>(problem.softcap);
  const auto inverse =
      static_cast<typename S::Real>(lesser<double>(1 / problem.softcap, -S::kLowest));
  for (int64_t index = 0; index < count; index += S::kLanes)
    S::store(scores + index, cap * tanh_of<S>(S::load(scores + index) * inverse));
}

template <class S, class Vec = typename S::Vec>
RAPT_SHARED Vec add_alibi(Vec score, Vec slope, Vec distance) {
  return S::mul_add(-slope, S::max(distance, -distance), score);
}

template <class S, class Vec = typename S::Vec>
RAPT_SHARED Vec add_bias(Vec score, Vec bias) {
  return bias == S::kHidden ? bias : score + bias;
}

template <class S, class Vec = typename S::Vec>
RAPT_SHARED Vec hide_outside(Vec score, Vec key, Vec begin, Vec end) {
  score = key < begin ? S::splat(S::kHidden) : score;
  return key < end ? score : S::splat(S::kHidden);
}

// A key's place in a block, limited to the block, so that it is exact as a Real.
template <class S>
RAPT_SHARED typename S::Real place_in(Range block, int32_t key) {
  return static_cast<typename S::Real>(core::clamp(key, block.begin, block.end) - block.begin);
}

}  // namespace rapt::cpu
