// Scale, softcap, ALiBi, masks and visibility, on a warp's 16 rows of dot products.
//
// mma.sync and wgmma agree on where they are: a lane's element i is in row lane / 4 + 8 * (i / 2 %
// 2) and column 8 * (i / 4) + 2 * (lane % 4) + i % 2.
#pragma once

#include "cuda/ptx/math.cuh"
#include "cuda/tile/key_walk.cuh"

namespace rapt::cuda {

// The lane's element number n of its row `half`, and that element's column past the lane's first.
RAPT_DEVICE constexpr int element_of(int half, int n) { return n / 2 * 4 + half * 2 + n % 2; }
RAPT_DEVICE constexpr int column_of(int n) { return n / 2 * 8 + n % 2; }
RAPT_DEVICE int first_column() { return lane_id() % 4 * 2; }
RAPT_DEVICE int lane_row(int first_row, int half) { return first_row + lane_id() / 4 + 8 * half; }

namespace detail {

// Rows that see nothing borrow a live query, so that all their reads are legal.
RAPT_DEVICE Row scoring_row(const Job& job, const core::Work& work, int tile_row) {
  Row row = find_row(job, work, tile_row);
  row.query = core::lesser(row.query, work.sequence.queries - 1);
  return row;
}

// A bit for each of the lane's Count elements of a row whose column is below `column`.
template <int Count>
RAPT_DEVICE auto elements_below(int column) {
  const int past = core::clamp(column, 0, Count * 4) - first_column();
  const int count = core::greater((past >> 3) * 2 + core::lesser(past & 7, 2), 0);
  if constexpr (Count <= 32)
    return __funnelshift_lc(~0U, 0, count);
  else
    return (uint64_t{1} << count) - 1;
}

template <int N>
RAPT_DEVICE void hide_outside(float (&scores)[N], int half, core::Range seen, int first_key) {
  const auto visible =
      elements_below<N / 2>(seen.end - first_key) & ~elements_below<N / 2>(seen.begin - first_key);
#pragma unroll
  for (int n = 0; n < N / 2; ++n)
    if ((visible >> n & 1) == 0) scores[element_of(half, n)] = -INFINITY;
}

template <int N>
RAPT_DEVICE void add_alibi(float (&scores)[N], int half, float slope, int anchor_column) {
  const float anchor = static_cast<float>(anchor_column) - static_cast<float>(first_column());
#pragma unroll
  for (int n = 0; n < N / 2; ++n) {
    float& score = scores[element_of(half, n)];
    score = fmaf(-slope, fabsf(anchor - static_cast<float>(column_of(n))), score);
  }
}

// The lane's two rows of a tile of the mask, from the lane's first column. Only `columns` of them lie
// inside the mask; the rest are hidden later, as an edge.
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

// Calls visit.operator()<M>() for the mask's type M, which is boolean, float32 or E.
template <core::Element E, class Visit>
RAPT_DEVICE void with_mask_type(const core::Mask& mask, Visit visit) {
  if (mask.element == core::Element::boolean)
    visit.template operator()<core::Element::boolean>();
  else if (mask.element == E)
    visit.template operator()<E>();
  else
    visit.template operator()<core::Element::f32>();
}

template <core::Element E, int N>
RAPT_DEVICE void add_aligned_mask(float (&scores)[N], const core::Mask& mask, const MaskRows& rows) {
  with_mask_type<E>(mask, [&]<core::Element M>() {
    struct alignas(2 * sizeof(MaskWord<M>)) Pair {
      MaskWord<M> even, odd;
    };
    const auto* words = static_cast<const MaskWord<M>*>(mask.data);
#pragma unroll
    for (int i = 0; i < N; i += 2) {
      const auto pair = *reinterpret_cast<const Pair*>(words + rows.first[i / 2 % 2] + i / 4 * 8);
      scores[i] = with_mask<M>(scores[i], pair.even);
      scores[i + 1] = with_mask<M>(scores[i + 1], pair.odd);
    }
  });
}

// Any stride and any tail. Unrolled it would be most of the kernel, so the scores rotate through a
// short loop, which keeps their indices constant.
template <core::Element E, int N>
RAPT_DEVICE void add_strided_mask(float (&scores)[N], const core::Mask& mask, const MaskRows& rows) {
  constexpr int kAtOnce = N % 16 == 0 ? 16 : 8;
#pragma unroll 1
  for (int first = 0; first < 2 * N; first += 2 * kAtOnce) {
    float done[kAtOnce];
    with_mask_type<E>(mask, [&]<core::Element M>() {
      const auto* words = static_cast<const MaskWord<M>*>(mask.data);
#pragma unroll
      for (int i = 0; i < kAtOnce; ++i) {
        const int64_t column = min(first + i / 4 * 8 + i % 2, rows.columns - 1);
        const int64_t offset = column * static_cast<int32_t>(mask.dim_stride);
        done[i] = with_mask<M>(scores[i], words[rows.first[i / 2 % 2] + offset]);
      }
    });
#pragma unroll
    for (int i = 0; i < N; ++i) scores[i] = i + kAtOnce < N ? scores[i + kAtOnce] : done[i + kAtOnce - N];
  }
}

template <core::Element E, int N>
RAPT_DEVICE void add_mask(float (&scores)[N], const Job& job, const core::Work& work,
                              int first_row, int first_key) {
  const core::Mask& mask = job.problem.mask;
  const int columns = work.sequence.keys.end - first_key;
  MaskRows rows{{}, columns - first_column()};
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    const Row row = scoring_row(job, work, lane_row(first_row, half));
    rows.first[half] = mask.offset(work.sequence.index, row.head, row.query) +
                       (first_key + first_column()) * mask.dim_stride;
  }
  if (job.aligned_mask && warp_uniform(columns >= 2 * N))
    add_aligned_mask<E>(scores, mask, rows);
  else
    add_strided_mask<E>(scores, mask, rows);
}

}  // namespace detail

// Plain scores stay unscaled dot products; general ones come out in natural-log units.
// `first_key` is below the sequence's last readable key.
template <core::Element E, bool General, int N>
RAPT_DEVICE void make_scores(float (&scores)[N], const Job& job, const core::Work& work,
                             int first_row, int first_key, TileNeeds needs) {
  first_row = unhoisted(first_row);
  if constexpr (General) {
#pragma unroll
    for (int i = 0; i < N; ++i) scores[i] = __fmul_rn(scores[i], job.scale);
    if (job.softcap != 0) {
#pragma unroll
      for (int i = 0; i < N; ++i) scores[i] = __fmul_rn(ptx::tanh(scores[i]), job.softcap);
    }
    if (job.problem.alibi_slopes) {
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        const Row row = detail::scoring_row(job, work, lane_row(first_row, half));
        detail::add_alibi(scores, half, job.problem.alibi_slopes.at(work.sequence.index, row.head),
                          core::alibi_anchor(work.sequence, row.query) - first_key);
      }
    }
    if (needs.mask) detail::add_mask<E>(scores, job, work, first_row, first_key);
  }
  if (!needs.edge) return;
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    const Row row = detail::scoring_row(job, work, lane_row(first_row, half));
    detail::hide_outside(scores, half, work.sequence.seen_by(row.query), first_key);
  }
}

}  // namespace rapt::cuda
