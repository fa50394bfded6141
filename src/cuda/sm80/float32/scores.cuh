// The score modifiers, as precise as float32's bound needs them.
#pragma once

#include "cuda/collective/scores.cuh"
#include "cuda/sm80/float32/arguments.hpp"

namespace rapt::cuda::float32 {

// Short sequences seldom fill a key tile or have aligned rows. So a mask that is boolean or float32
// and has contiguous rows is read element by element, but all at once.
struct TileWithMask : TileFromWork<core::Element::f32, true> {
  template <int N>
  RAPT_DEVICE void apply_mask(float (&scores)[N], int first_row) const {
    using core::Element;
    const core::Mask& mask = job.problem.mask;
    if (mask.dim_stride != 1 || (mask.element != Element::boolean && mask.element != Element::f32))
      return add_mask<Element::f32, false>(scores, job, work, first_row, first_key);
    const int first = first_key + Fragment::first_column();
    const int columns = work.sequence.keys.end - first;
    detail::with_native_type<Element::f32>(mask, [&]<Element M>() {
      const detail::MaskWord<M>* rows[2];
#pragma unroll
      for (int r = 0; r < 2; ++r) {
        const Row row = scoring_row(job, work, Fragment::tile_row(first_row, r));
        rows[r] = static_cast<const detail::MaskWord<M>*>(mask.data) + first +
                  mask.offset(work.sequence.index, row.head, row.query);
      }
#pragma unroll
      for (int i = 0; i < N; ++i) {
        const int column = i / 4 * 8 + i % 2;
        scores[i] =
            detail::with_mask<M>(scores[i], column < columns ? rows[Fragment::row(i)][column] : 0);
      }
    });
  }
};

// The scores come scaled.
template <int N>
RAPT_DEVICE void modify_scores(float (&scores)[N], const Arguments& arguments,
                               const core::WorkTile& work, int first_row, int first_key,
                               TileNeeds needs) {
  const Job& job = arguments.job;
  if (arguments.softcap != 0) {
#pragma unroll
    for (float& score : scores) score = arguments.capped(score);
  }
  needs.mask |= job.problem.mask && job.summary.kinds == nullptr;
  make_scores<true>(scores, job, work, first_row, first_key, needs,
                    TileWithMask{{job, work, first_key}}, {{1, 1}});
}

}  // namespace rapt::cuda::float32
