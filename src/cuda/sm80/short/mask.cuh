// Masks in the short kernels, which read them with no scan before.
#pragma once

#include "cuda/collective/masks.cuh"
#include "cuda/sm80/short/config.hpp"

namespace rapt::cuda::shorts {

// Calls visit(index, load(index)) for every `step`th index. Several loads are in flight at once,
// which unrolling alone does not achieve.
template <class Load, class Visit>
RAPT_DEVICE void for_each_loaded(uint32_t first, uint32_t end, uint32_t step, Load load,
                                 Visit visit) {
  constexpr int kAtOnce = 8;
#pragma unroll 1
  for (; first < end; first += kAtOnce * step) {
    decltype(load(first)) values[kAtOnce];
#pragma unroll
    for (int i = 0; i < kAtOnce; ++i) values[i] = load(min(first + i * step, end - 1));
#pragma unroll
    for (int i = 0; i < kAtOnce; ++i)
      if (first + i * step < end) visit(first + i * step, values[i]);
  }
}

template <core::Element E, class Visit>
RAPT_DEVICE void with_usual_type(const core::Mask& mask, Visit visit) {
  if (mask.element == core::Element::f32)
    visit.template operator()<core::Element::f32>();
  else
    cuda::detail::with_native_type<E>(mask, visit);
}

// For a mask that has one row for all of a work tile's rows, as a padding mask does. Narrows the
// sequence's keys to the first and last that it shows, and returns whether it changes any score
// between them. A whole warp calls this.
template <core::Element E>
RAPT_DEVICE bool narrow_to_mask(const core::Mask& mask, int32_t head, core::Sequence& sequence) {
  core::Range shown{kMostTokens, 0};
  int32_t untouched = 0;
  with_usual_type<E>(mask, [&]<core::Element M>() {
    const auto* row = static_cast<const cuda::detail::MaskWord<M>*>(mask.data) +
                      mask.offset(sequence.index, head, 0);
    for_each_loaded(
        sequence.keys.begin + lane_id(), sequence.keys.end, 32,
        [&](uint32_t key) { return row[key]; },
        [&](int32_t key, auto word) {
          const float bias = cuda::detail::with_mask<M>(0, word);
          if (bias != -INFINITY) shown = {min(shown.begin, key), key + 1};
          untouched += bias == 0 ? 1 : 0;
        });
  });
  shown = {__reduce_min_sync(kWholeWarp, shown.begin), __reduce_max_sync(kWholeWarp, shown.end)};
  sequence.keys = shown.empty() ? core::Range{} : shown;
  return __reduce_add_sync(kWholeWarp, untouched) != shown.size();
}

// add_mask, with a quick way for rows that are not aligned and for a last step. Over few keys those
// are the rule.
template <core::Element E, int N>
RAPT_DEVICE void apply_mask(float (&scores)[N], const Job& job, const core::WorkTile& work,
                            int first_row, int first_key) {
  const core::Mask& mask = job.problem.mask;
  const int columns = work.sequence.keys.end - first_key;
  cuda::detail::MaskRows rows{{}, columns - Fragment::first_column()};
#pragma unroll
  for (int r = 0; r < 2; ++r) {
    const Row row = scoring_row(job, work, Fragment::tile_row(first_row, r));
    rows.first[r] = mask.offset(work.sequence.index, row.head, row.query) +
                    int64_t{first_key + Fragment::first_column()} * int32_t(mask.dim_stride);
  }
  if (!is_usual_mask(job)) return cuda::detail::add_strided_mask(scores, mask, rows);
  if (job.aligned_mask && columns >= 2 * N)
    return cuda::detail::add_aligned_mask<E>(scores, mask, rows);
  with_usual_type<E>(mask, [&]<core::Element M>() {
    using Word = cuda::detail::MaskWord<M>;
    const Word* words[2] = {static_cast<const Word*>(mask.data) + rows.first[0],
                            static_cast<const Word*>(mask.data) + rows.first[1]};
#pragma unroll
    for (int i = 0; i < N; ++i) {
      // A step ends less than kKeyStep past the last key.
      const int column = i / 4 * 8 + i % 2;
      const bool inside = column < 2 * N - kKeyStep || column < rows.columns;
      scores[i] =
          cuda::detail::with_mask<M>(scores[i], inside ? words[Fragment::row(i)][column] : Word{});
    }
  });
}

}  // namespace rapt::cuda::shorts
