// Attention on the ordinary cores, for any type, stride and head size.
//
// A thread has 4 rows by 4 keys of a 64 x 64 tile of scores, and 4 rows by 8 columns of the output.
// Q, K and V pass through shared memory in slices. Values wider than kColumns take several passes
// over the keys.
#include <limits>

#include "core/formats/scales.hpp"
#include "cuda/collective/combine.cuh"
#include "cuda/collective/key_walk.cuh"
#include "cuda/runtime/tensor_cores.hpp"
#include "cuda/scheduler/static_scheduler.cuh"

namespace rapt::cuda {
namespace {

constexpr int kThreads = 256;
constexpr int kTile = 64;
constexpr int kSlice = 32;  // columns of Q and K, or keys of V, in shared memory at a time
constexpr int kColumns = 128;
constexpr int64_t kAbsent = INT64_MIN;

template <core::Element E>
using SumOf = std::conditional_t<E == core::Element::f64, double, float>;

// Rows are padded against bank conflicts.
template <class Real>
struct Memory {
  union {
    struct {
      Real queries[kTile][kSlice + 4];
      Real keys[kTile][kSlice + 4];
    } operands;
    Real values[kSlice][kColumns];
  };
  Real weights[kTile][kTile + 4];
  core::RowScorer<Real> scorers[kTile];
  int64_t query_rows[kTile];
  int64_t key_rows[kTile];
  int64_t value_rows[kTile];
  int64_t query_scales[kTile];  // these three only where some input is quantised
  int64_t key_scales[kTile];
  int64_t value_scales[kTile];
};

// With Scaled, some input is quantised: each has its own element type, and E sets only the sums'.
template <core::Element E, bool Scaled>
class Attention {
  using Real = SumOf<E>;
  static constexpr Real kLowest = std::numeric_limits<Real>::lowest();

 public:
  RAPT_DEVICE Attention(const Job& job, const core::WorkTile& work, Memory<Real>& memory)
      : job_(job),
        work_(work),
        memory_(memory),
        first_row_(threadIdx.x / 16 * 4),
        column_(threadIdx.x % 16),
        warp_has_rows_(threadIdx.x / 32 * 8 < live_queries(work).size() * job.tiling.heads) {}

  RAPT_DEVICE void run() {
    if (threadIdx.x < kTile) find_query(threadIdx.x);
    const KeyWalk<true> walk(job_, work_);
    for (int first = 0; first < 4 * fours_in_row(job_); first += kColumns) {
      core::SoftmaxState<Real> weights[4];
      Real sums[4][8] = {};
      for (int tile = walk.below(job_, work_.key_tiles.end); walk.holds(tile);
           tile = walk.below(job_, tile)) {
        __syncthreads();
        if (threadIdx.x < kTile) find_key(threadIdx.x, int64_t{tile} * kTile + threadIdx.x);
        Real dots[4][4] = {};
        multiply_keys(dots);
        Real shrink[4];
#pragma unroll
        for (int r = 0; r < 4; ++r) shrink[r] = weigh(dots[r], first_row_ + r, tile, weights[r]);
        // Summed apart first, which keeps float32 accurate over millions of keys.
        Real fresh[4][8] = {};
        multiply_values(fresh, first);
#pragma unroll
        for (int r = 0; r < 4; ++r)
#pragma unroll
          for (int c = 0; c < 8; ++c) sums[r][c] = sums[r][c] * shrink[r] + fresh[r][c];
      }
#pragma unroll
      for (int r = 0; r < 4; ++r)
#pragma unroll
        for (int half = 0; half < 2; ++half) {
          const int four = first / 4 + 16 * half + column_;
          const Real* mine = sums[r] + 4 * half;
          if (four < fours_in_row(job_))
            store_piece<Real, 1>(job_, work_, first_row_ + r, four,
                                 {weights[r], {mine[0], mine[1], mine[2], mine[3]}});
        }
    }
  }

 private:
  static RAPT_DEVICE Four<Real> four_at(const Real& first) {
    return reinterpret_cast<const Four<Real>&>(first);
  }

  RAPT_DEVICE void find_query(int tile_row) {
    const Row row = find_row(job_, work_, tile_row);
    const bool live = row.exists && row.query < work_.sequence.queries;
    memory_.query_rows[tile_row] =
        live ? core::query_offset(job_.problem.q, work_.sequence, row.head, row.query) : kAbsent;
    if (Scaled && live)
      memory_.query_scales[tile_row] =
          core::query_scale_offset(job_.problem.q, work_.sequence, row.head, row.query);
    memory_.scorers[tile_row] =
        live ? core::RowScorer<Real>(job_.problem, work_.sequence, row.head, row.query)
             : core::RowScorer<Real>();
  }

  RAPT_DEVICE void find_key(int row, int64_t key) {
    memory_.key_rows[row] = memory_.value_rows[row] = kAbsent;
    if (!work_.sequence.keys.contains(key)) return;
    const core::KeyPlace place =
        core::find_key(job_.problem, work_.sequence, static_cast<int32_t>(key));
    memory_.key_rows[row] = core::key_offset(job_.problem.k, place, work_.kv_head);
    memory_.value_rows[row] = core::key_offset(job_.problem.v, place, work_.kv_head);
    if constexpr (Scaled) {
      const int32_t sequence = work_.sequence.index;
      memory_.key_scales[row] =
          core::scale_offset(job_.problem.k, sequence, place.outer, work_.kv_head, place.token);
      memory_.value_scales[row] =
          core::scale_offset(job_.problem.v, sequence, place.outer, work_.kv_head, place.token);
    }
  }

  static RAPT_DEVICE Real load(const core::Operand& operand, int64_t row, const int64_t& scale_row,
                               int column) {
    if (Scaled && core::is_quantized(operand))
      return core::load_quantized(operand, row, scale_row, column);
    return core::load_real<Real>(operand.data, Scaled ? operand.element : E,
                                 row + column * operand.dim_stride);
  }

  template <int Width, int Rows, int Pitch>
  static RAPT_DEVICE void load_slice(Real (&to)[Rows][Pitch], const core::Operand& operand,
                                     const int64_t* rows, const int64_t* scale_rows,
                                     int first_column, int dim) {
    const int column = threadIdx.x % Width;
    constexpr int kAtOnce = kThreads / Width;
    Real loaded[Rows / kAtOnce];
#pragma unroll
    for (int i = 0; i < Rows / kAtOnce; ++i) {
      const int index = i * kAtOnce + threadIdx.x / Width;
      const int64_t row = rows[index];
      loaded[i] = row != kAbsent && first_column + column < dim
                      ? load(operand, row, scale_rows[index], first_column + column)
                      : 0;
    }
#pragma unroll
    for (int i = 0; i < Rows / kAtOnce; ++i)
      to[i * kAtOnce + threadIdx.x / Width][column] = loaded[i];
  }

  RAPT_DEVICE void multiply_keys(Real (&dots)[4][4]) {
    const core::Problem& problem = job_.problem;
    auto& [queries, keys] = memory_.operands;
    __syncthreads();
    for (int first = 0; first < problem.qk_dim; first += kSlice) {
      load_slice<kSlice>(queries, problem.q, memory_.query_rows, memory_.query_scales, first,
                         problem.qk_dim);
      load_slice<kSlice>(keys, problem.k, memory_.key_rows, memory_.key_scales, first,
                         problem.qk_dim);
      __syncthreads();
#pragma unroll 2
      for (int d = 0; d < (warp_has_rows_ ? kSlice : 0); d += 4)
#pragma unroll
        for (int k = 0; k < 4; ++k) {
          const Four<Real> key = four_at(keys[16 * k + column_][d]);
#pragma unroll
          for (int r = 0; r < 4; ++r) {
            const Four<Real> query = four_at(queries[first_row_ + r][d]);
#pragma unroll
            for (int i = 0; i < 4; ++i) dots[r][k] += query.values[i] * key.values[i];
          }
        }
      __syncthreads();
    }
  }

  // Leaves the row's weights in shared memory. Returns the factor for its earlier sums.
  RAPT_DEVICE Real weigh(Real (&scores)[4], int row, int tile, core::SoftmaxState<Real>& weight) {
    Real top = weight.empty() ? kLowest : weight.row_max;
#pragma unroll
    for (int k = 0; k < 4; ++k) {
      scores[k] = memory_.scorers[row].score(job_.problem, scores[k],
                                             int64_t{tile} * kTile + 16 * k + column_);
      top = fmax(top, scores[k]);
    }
    for (int distance = 1; distance < 16; distance *= 2)
      top = fmax(top, __shfl_xor_sync(kWholeWarp, top, distance));
    Real sum = 0;
#pragma unroll
    for (int k = 0; k < 4; ++k)
      sum += memory_.weights[row][16 * k + column_] = exp(scores[k] - top);
    for (int distance = 1; distance < 16; distance *= 2)
      sum += __shfl_xor_sync(kWholeWarp, sum, distance);
    const Real shrink = weight.rescale_to(top);
    weight = {top, weight.row_sum * shrink + sum};
    return shrink;
  }

  RAPT_DEVICE void multiply_values(Real (&sums)[4][8], int first_column) {
    for (int first = 0; first < kTile; first += kSlice) {
      if (first > 0) __syncthreads();
      load_slice<kColumns>(memory_.values, job_.problem.v, memory_.value_rows + first,
                           memory_.value_scales + first, first_column, job_.problem.v_dim);
      __syncthreads();
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        if (!warp_has_rows_ || first_column + 64 * half >= job_.problem.v_dim) break;
#pragma unroll 2
        for (int key = 0; key < kSlice; key += 4)
#pragma unroll
          for (int r = 0; r < 4; ++r) {
            const Four<Real> weights = four_at(memory_.weights[first_row_ + r][first + key]);
#pragma unroll
            for (int k = 0; k < 4; ++k) {
              const Four<Real> values = four_at(memory_.values[key + k][64 * half + 4 * column_]);
#pragma unroll
              for (int i = 0; i < 4; ++i)
                sums[r][4 * half + i] += weights.values[k] * values.values[i];
            }
          }
      }
    }
  }

  const Job& job_;
  const core::WorkTile& work_;
  Memory<Real>& memory_;
  const int first_row_;
  const int column_;
  const bool warp_has_rows_;
};

template <core::Element E>
constexpr int kResident = E == core::Element::f64 ? 1 : 2;

template <core::Element E, bool Scaled>
__global__ __launch_bounds__(kThreads, kResident<E>) void general(const __grid_constant__ Job job) {
  extern __shared__ __align__(16) char slices[];
  for_each_work(job, [&](const core::WorkTile& work) {
    Attention<E, Scaled>(job, work, *reinterpret_cast<Memory<SumOf<E>>*>(slices)).run();
  });
}

PreparedJob prepare(const core::Problem& problem, const core::Device& device, void* workspace) {
  PreparedJob prepared(problem, core::make_tiling(problem, kTile, kTile), workspace);
  prepared.schedule(device, 2 * device.multiprocessors);
  return prepared;
}

template <core::Element E, bool Scaled = false>
void launch_for(const PreparedJob& prepared, const core::Launch& launch) {
  launch_kernel<general<E, Scaled>>(prepared.grid(kThreads, sizeof(Memory<SumOf<E>>)), prepared.job,
                                    launch);
}

void launch_general(const core::Problem& problem, const core::Launch& launch) {
  using core::Element;
  const DeviceGuard guard(launch.device.index);
  const PreparedJob prepared = prepare(problem, launch.device, launch.workspace);
  prepared.run(launch, [&] {
    if (core::has_quantized_input(problem))
      return problem.q.element == Element::f64 ? launch_for<Element::f64, true>(prepared, launch)
                                               : launch_for<Element::f32, true>(prepared, launch);
    switch (problem.q.element) {
      case Element::f64: return launch_for<Element::f64>(prepared, launch);
      case Element::f32: return launch_for<Element::f32>(prepared, launch);
      case Element::f16: return launch_for<Element::f16>(prepared, launch);
      default: return launch_for<Element::bf16>(prepared, launch);
    }
  });
}

}  // namespace

using core::Feature;

extern constexpr core::Implementation cuda_general_kernel{
    .features =
        core::kAnyInputTypes | core::kRaggedBatches | core::kBands | core::kScoreModifiers |
        core::Features{Feature::sinks, Feature::lse, Feature::num_splits, Feature::batch_invariant},
    .fast_paths = kSharedFastPaths,
    .workspace_bytes =
        [](const core::Problem& problem, const core::Device& device) {
          return prepare(problem, device, nullptr).arena.used();
        },
    .launch = launch_general};

}  // namespace rapt::cuda
