// make_scores for a scattered key tile, whose keys a list has named one by one.
#pragma once

#include "cuda/collective/scores.cuh"

namespace rapt::cuda {

inline constexpr core::FastPath kUnmodifiedListedScores{
    "unmodified scores of listed keys",
    core::kUnmodifiedScores.features | core::Features{core::Feature::indices}};

// Whether a kernel with key tiles of `keys` can do without HasModifiers. With lists, no scattered
// tile may be an edge tile, so the queries that share a list must see the same of its keys.
inline bool has_unmodified_scores(const core::Problem& problem, int keys) {
  const core::KeyLists& lists = problem.lists;
  const bool banded = problem.left != core::kOpenWindow || problem.right != core::kOpenWindow;
  const int64_t sharing =
      core::has_one_list_for_all(problem) ? problem.queries.capacity : lists.rows;
  return kUnmodifiedListedScores.serves(problem) &&
         (!lists || lists.keys % keys == 0 || !banded || sharing == 1);
}

namespace detail {

// One score at a time. The scores rotate through a short loop, which keeps their indices constant.
template <int N>
RAPT_DEVICE void score_one_by_one(float (&scores)[N], const Job& job, const core::WorkTile& work,
                                  int first_row, uint32_t first_position) {
  const core::Problem& problem = job.problem;
  const int64_t list =
      core::list_offset(problem.lists, work.sequence, work.kv_head, work.queries.begin);
#pragma unroll
  for (int r = 0; r < 2; ++r) {
    const Row row = scoring_row(job, work, Fragment::tile_row(first_row, r));
    const core::RowScorer<float> scorer(problem, work.sequence, row.head, row.query);
#pragma unroll 1
    for (int n = 0; n < N / 2; ++n) {
      const int32_t key = core::listed_key(
          problem.lists, list, first_position + Fragment::first_column() + Fragment::column(n),
          scorer.seen);
      const float score = scorer.score(problem, scores[Fragment::index(r, 0)], key);
#pragma unroll
      for (int i = 0; i < N / 2; ++i)
        scores[Fragment::index(r, i)] = i + 1 < N / 2 ? scores[Fragment::index(r, i + 1)] : score;
    }
  }
}

}  // namespace detail

// `named` has a bit for each column that holds a key, and `edge` says that some row does not see
// all of those.
template <bool HasModifiers, int N>
RAPT_DEVICE void make_scattered_scores(float (&scores)[N], const Job& job,
                                       const core::WorkTile& work, int first_row,
                                       uint32_t first_position, uint64_t named, bool edge) {
  if constexpr (HasModifiers) {
    if (edge || job.problem.mask || job.problem.alibi_slopes)
      return detail::score_one_by_one(scores, job, work, hint::no_hoist(first_row), first_position);
    detail::scale_and_cap(scores, job, {{job.scale, job.scale}});
  }
  if (named == ~uint64_t{0} >> (64 - 2 * N)) [[likely]]
    return;
  named >>= Fragment::first_column();
#pragma unroll
  for (int i = 0; i < N; ++i)
    if ((named >> (i / 4 * 8 + i % 2) & 1) == 0) scores[i] = -INFINITY;
}

}  // namespace rapt::cuda
