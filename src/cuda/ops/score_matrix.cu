// Storing every score: a warp takes a row, and each lane every 32nd key.
#include "cuda/ops/steps.hpp"
#include "cuda/ptx/grid.cuh"
#include "cuda/runtime/launch.hpp"

namespace rapt::cuda {
namespace {

constexpr int kWarps = 4;
constexpr int kThreads = 32 * kWarps;
constexpr int64_t kMostCtas = 1 << 16;

template <class Real>
RAPT_DEVICE void store_row(const core::ScoreMatrix& matrix, int32_t index, int32_t head,
                           int32_t query) {
  const core::Problem& problem = matrix.problem;
  const int64_t row = matrix.to.offset(index, head, query);
  if (matrix.has_bad_length(index)) {
    for (int64_t key = lane_id(); key < problem.keys.capacity; key += 32)
      core::store_real(matrix.to.data, matrix.to.element, row + key * matrix.to.dim_stride,
                       Real{NAN});
    return;
  }
  const core::Sequence sequence = core::find_sequence(problem, index, {});
  const core::RowScorer<Real> scorer(problem, sequence, head, query);
  const core::View& q = problem.q;
  const core::View& k = problem.k;
  const int64_t q_row = core::query_offset(q, sequence, head, query);
  const auto score = [&](int64_t key) {
    const int64_t k_row = k.offset(index, head / problem.group(), key);
    const int32_t dims = scorer.seen.contains(key) ? problem.qk_dim : 0;
    Real dot = 0;
    for (int32_t dim = 0; dim < dims; ++dim)
      dot += core::load_real<Real>(q.data, q.element, q_row + dim * q.dim_stride) *
             core::load_real<Real>(k.data, k.element, k_row + dim * k.dim_stride);
    return scorer.score(problem, dot, key);
  };

  // Scores are made twice for a softmax, since the matrix's type may be too narrow to hold them.
  core::SoftmaxState<Real> state;
  if (matrix.softmax) {
    for (int64_t key = int64_t{scorer.seen.begin} + lane_id(); key < scorer.seen.end; key += 32)
      state = core::with_score(state, score(key));
    for (int distance = 16; distance > 0; distance /= 2)
      state =
          state + core::SoftmaxState<Real>{__shfl_xor_sync(kWholeWarp, state.row_max, distance),
                                           __shfl_xor_sync(kWholeWarp, state.row_sum, distance)};
  }
  for (int64_t key = lane_id(); key < problem.keys.capacity; key += 32)
    core::store_score(matrix, row, key, score(key), state);
}

template <class Real>
__global__ void __launch_bounds__(kThreads, 6)
    score_matrix_kernel(const __grid_constant__ core::ScoreMatrix matrix) {
  ptx::pdl_trigger_and_wait();
  const core::Problem& problem = matrix.problem;
  const int64_t queries = problem.queries.capacity;
  for (int64_t row = int64_t{blockIdx.x} * kWarps + threadIdx.x / 32;
       row < problem.query_capacity() * problem.q_heads; row += int64_t{gridDim.x} * kWarps)
    store_row<Real>(matrix, static_cast<int32_t>(row / queries / problem.q_heads),
                    static_cast<int32_t>(row / queries % problem.q_heads),
                    static_cast<int32_t>(row % queries));
}

}  // namespace

void store_scores(const core::ScoreMatrix& matrix, const core::Launch& launch) {
  const DeviceGuard guard(launch.device.index);
  const int64_t rows = matrix.problem.query_capacity() * matrix.problem.q_heads;
  const Grid grid{core::lesser(core::ceil_div<int64_t>(rows, kWarps), kMostCtas), kThreads};
  if (matrix.problem.q.element == core::Element::f64)
    return launch_kernel<score_matrix_kernel<double>>(grid, matrix, launch);
  launch_kernel<score_matrix_kernel<float>>(grid, matrix, launch);
}

}  // namespace rapt::cuda
