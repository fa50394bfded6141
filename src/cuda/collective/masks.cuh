// Applying a boolean mask or a bias to a warp's 16 rows of scores.
#pragma once

#include "cuda/collective/fragment.cuh"
#include "cuda/collective/shared_tile.cuh"
#include "cuda/ptx/math.cuh"

namespace rapt::cuda {
namespace detail {

// The lane's two rows of a tile of the mask, from the lane's first column. Only `columns` of them
// lie inside the mask; the rest are hidden later, as an edge.
struct MaskRows {
  int64_t first[2];
  int columns;
};

template <core::Element M>
using MaskWord = std::conditional_t<M == core::Element::boolean, uint8_t,
                                    std::conditional_t<M == core::Element::f32, float, uint16_t>>;

template <core::Element M>
RAPT_DEVICE float with_mask(float score, MaskWord<M> word) {
  if constexpr (M == core::Element::boolean)
    return word != 0 ? score : -INFINITY;
  else
    return ptx::add_bias(score, core::load_real<float>(&word, M, 0));
}

// Calls visit.operator()<M>() for a native mask's type M, which is boolean or E.
template <core::Element E, class Visit>
RAPT_DEVICE void with_native_type(const core::Mask& mask, Visit visit) {
  if (mask.element == core::Element::boolean)
    visit.template operator()<core::Element::boolean>();
  else
    visit.template operator()<E>();
}

template <core::Element E, int N>
RAPT_DEVICE void add_aligned_mask(float (&scores)[N], const core::Mask& mask,
                                  const MaskRows& rows) {
  with_native_type<E>(mask, [&]<core::Element M>() {
    struct alignas(2 * sizeof(MaskWord<M>)) Pair {
      MaskWord<M> even, odd;
    };
    const auto* words = static_cast<const MaskWord<M>*>(mask.data);
#pragma unroll
    for (int i = 0; i < N; i += 2) {
      const auto pair =
          *reinterpret_cast<const Pair*>(words + rows.first[Fragment::row(i)] + i / 4 * 8);
      scores[i] = with_mask<M>(scores[i], pair.even);
      scores[i + 1] = with_mask<M>(scores[i + 1], pair.odd);
    }
  });
}

// Any type, stride and tail. Unrolled it would be most of the kernel, so the scores rotate through
// a short loop, which keeps their indices constant.
template <int N>
RAPT_DEVICE void add_strided_mask(float (&scores)[N], const core::Mask& mask,
                                  const MaskRows& rows) {
  constexpr int kAtOnce = 8;
#pragma unroll 1
  for (int first = 0; first < 2 * N; first += 2 * kAtOnce) {
    float done[kAtOnce];
    const auto add = [&]<core::Element M>() {
#pragma unroll
      for (int i = 0; i < kAtOnce; ++i) {
        const int64_t column = min(first + i / 4 * 8 + i % 2, rows.columns - 1);
        const int64_t at =
            rows.first[Fragment::row(i)] + column * static_cast<int32_t>(mask.dim_stride);
        if constexpr (M == core::Element::f64)
          done[i] = ptx::add_bias(scores[i],
                                  core::narrow_bias(static_cast<const double*>(mask.data)[at]));
        else
          done[i] = with_mask<M>(scores[i], static_cast<const MaskWord<M>*>(mask.data)[at]);
      }
    };
    switch (mask.element) {
      case core::Element::boolean: add.template operator()<core::Element::boolean>(); break;
      case core::Element::f16: add.template operator()<core::Element::f16>(); break;
      case core::Element::bf16: add.template operator()<core::Element::bf16>(); break;
      case core::Element::f32: add.template operator()<core::Element::f32>(); break;
      default: add.template operator()<core::Element::f64>();
    }
#pragma unroll
    for (int i = 0; i < N; ++i)
      scores[i] = i + kAtOnce < N ? scores[i + kAtOnce] : done[i + kAtOnce - N];
  }
}

}  // namespace detail

// Reads the mask from global memory. Without Pairs, only the short and slow path is compiled.
template <core::Element E, bool Pairs, int N>
RAPT_DEVICE void add_mask(float (&scores)[N], const Job& job, const core::WorkTile& work,
                          int first_row, int first_key) {
  const core::Mask& mask = job.problem.mask;
  const int columns = work.sequence.keys.end - first_key;
  detail::MaskRows rows{{}, columns - Fragment::first_column()};
#pragma unroll
  for (int r = 0; r < 2; ++r) {
    const Row row = scoring_row(job, work, Fragment::tile_row(first_row, r));
    rows.first[r] = mask.offset(work.sequence.index, row.head, row.query) +
                    (first_key + Fragment::first_column()) * mask.dim_stride;
  }
  if (Pairs && job.aligned_mask && warp_uniform(columns >= 2 * N))
    detail::add_aligned_mask<E>(scores, mask, rows);
  else
    detail::add_strided_mask(scores, mask, rows);
}

// Reads a mask of type M, which is boolean or of 16 bits, from a tile in shared memory.
template <core::Element M, int N, class Tile>
RAPT_DEVICE void add_staged_mask(float (&scores)[N], Tile tile, int first_row) {
  if constexpr (M != core::Element::boolean) {
#pragma unroll
    for (int step = 0; step < N / 8; ++step) {
      uint32_t pairs[4];
      ptx::load_matrices(pairs, tile.fragment(first_row, step));
#pragma unroll
      for (int i = 0; i < 8; ++i)
        scores[8 * step + i] =
            detail::with_mask<M>(scores[8 * step + i], pairs[i / 2] >> i % 2 * 16);
    }
  } else {
#pragma unroll
    for (int i = 0; i < N; i += 2) {
      const uint32_t pair =
          ptx::load_shared_16(tile.chunk(Fragment::tile_row(first_row, Fragment::row(i)), i / 8) +
                              i / 4 % 2 * 8 + Fragment::first_column());
      scores[i] = detail::with_mask<M>(scores[i], pair);
      scores[i + 1] = detail::with_mask<M>(scores[i + 1], pair >> 8);
    }
  }
}

// The same for a mask that is either boolean or E.
template <core::Element E, int N, class Tile>
RAPT_DEVICE void add_staged_mask(float (&scores)[N], const core::Mask& mask, Tile tile,
                                 int first_row) {
  detail::with_native_type<E>(
      mask, [&]<core::Element M>() { add_staged_mask<M>(scores, tile, first_row); });
}

}  // namespace rapt::cuda
