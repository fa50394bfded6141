// Score modifiers (scale, softcap, ALiBi and masks) and visibility, on a warp's 16 rows of S = QK.
#pragma once

#include "cuda/collective/key_walk.cuh"
#include "cuda/collective/masks.cuh"

namespace rapt::cuda {

namespace detail {

// A bit for each of the lane's Count elements of a row whose column is below `column`.
template <int Count>
RAPT_DEVICE auto elements_below(int column) {
  const int past = core::clamp(column, 0, Count * 4) - Fragment::first_column();
  const int count = core::greater((past >> 3) * 2 + core::lesser(past & 7, 2), 0);
  if constexpr (Count <= 32)
    return __funnelshift_lc(~0U, 0, count);
  else
    return (uint64_t{1} << count) - 1;
}

template <int N>
RAPT_DEVICE void hide_outside(float (&scores)[N], int r, core::Range seen) {
  const auto visible = elements_below<N / 2>(seen.end) & ~elements_below<N / 2>(seen.begin);
#pragma unroll
  for (int n = 0; n < N / 2; ++n)
    if ((visible >> n & 1) == 0) scores[Fragment::index(r, n)] = -INFINITY;
}

template <int N>
RAPT_DEVICE void add_alibi(float (&scores)[N], int r, float slope, int anchor_column) {
  const float anchor =
      static_cast<float>(anchor_column) - static_cast<float>(Fragment::first_column());
#pragma unroll
  for (int n = 0; n < N / 2; ++n) {
    float& score = scores[Fragment::index(r, n)];
    score = fmaf(-slope, fabsf(anchor - static_cast<float>(Fragment::column(n))), score);
  }
}

template <int N>
RAPT_DEVICE void scale_and_cap(float (&scores)[N], const Job& job, RowScales scales) {
#pragma unroll
  for (int i = 0; i < N; ++i) scores[i] = __fmul_rn(scores[i], scales.of[Fragment::row(i)]);
  if (job.softcap != 0) {
#pragma unroll
    for (int i = 0; i < N; ++i) scores[i] = __fmul_rn(ptx::tanh(scores[i]), job.softcap);
  }
}

}  // namespace detail

// Gives make_scores a key tile's edges and mask, in a kernel with no producer to prepare them.
template <core::Element E, bool MayHaveRanges = false>
struct TileFromWork {
  static constexpr bool kMayHaveRanges = MayHaveRanges;

  const Job& job;
  const core::WorkTile& work;
  int first_key;

  RAPT_DEVICE core::Corner corner() const {
    return work.sequence.corner(work.queries.begin, first_key);
  }

  template <int N>
  RAPT_DEVICE void apply_mask(float (&scores)[N], int first_row) const {
    add_mask<E, true>(scores, job, work, first_row, first_key);
  }
};

// Without modifiers the scores stay unscaled dot products, and the softmax applies the scale. With
// them, they are multiplied by `scales` and come out in natural-log units. `first_key` is below the
// end of the sequence's readable keys. Masks and key ranges need MayHide.
template <bool HasModifiers, bool MayHide = HasModifiers, int N, class Tile>
RAPT_DEVICE void make_scores(float (&scores)[N], const Job& job, const core::WorkTile& work,
                             int first_row, int first_key, TileNeeds needs, Tile tile,
                             RowScales scales) {
  first_row = hint::no_hoist(first_row);
  if constexpr (HasModifiers) {
    detail::scale_and_cap(scores, job, scales);
    if (job.problem.alibi_slopes) {
#pragma unroll
      for (int r = 0; r < 2; ++r) {
        const Row row = scoring_row(job, work, Fragment::tile_row(first_row, r));
        detail::add_alibi(scores, r, job.problem.alibi_slopes.at(work.sequence.index, row.head),
                          core::alibi_anchor(work.sequence, row.query) - first_key);
      }
    }
  }
  if constexpr (MayHide) {
    if (needs.mask) tile.apply_mask(scores, first_row);
  }
  if (!needs.edge) [[likely]]
    return;
  const core::Corner corner = tile.corner();
#pragma unroll
  for (int r = 0; r < 2; ++r) {
    const int row = Fragment::tile_row(first_row, r);
    core::Range seen = corner.seen_by(token_of_row(job, row));
    if (MayHide && Tile::kMayHaveRanges && job.problem.ranges) {
      const core::Range own =
          core::key_range_of(job.problem.ranges, work.sequence, scoring_row(job, work, row).query);
      seen = core::intersect(seen, {own.begin - first_key, own.end - first_key});
    }
    detail::hide_outside(scores, r, seen);
  }
}

template <bool HasModifiers, int N, class Tile>
RAPT_DEVICE void make_scores(float (&scores)[N], const Job& job, const core::WorkTile& work,
                             int first_row, int first_key, TileNeeds needs, Tile tile) {
  make_scores<HasModifiers>(scores, job, work, first_row, first_key, needs, tile,
                            {{job.scale, job.scale}});
}

}  // namespace rapt::cuda
