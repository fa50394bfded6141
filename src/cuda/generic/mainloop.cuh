// Attention on the ordinary cores, for one work tile.
//
// A thread has 4 rows by 4 keys of a 64 x 64 tile of scores, and 4 rows by 8 columns of the output.
// Q, K and V pass through shared memory in slices. Values wider than kColumns take several passes
// over the keys.
#pragma once

#include <limits>

#include "core/formats/scales.hpp"
#include "cuda/collective/combine.cuh"
#include "cuda/collective/key_walk.cuh"
#include "cuda/generic/config.cuh"

namespace rapt::cuda::generic {

// With Scaled, some input is quantised. Each then has its own element type, and E sets only the
// accumulators'.
template <core::Element E, bool Scaled>
class Mainloop {
  using Real = AccumOf<E>;
  static constexpr Real kLowest = std::numeric_limits<Real>::lowest();

 public:
  RAPT_DEVICE Mainloop(const Job& job, const core::WorkTile& work, SharedStorage<Real>& memory)
      : job_(job),
        work_(work),
        reach_(share_reach(job, work)),
        memory_(memory),
        first_row_(threadIdx.x / 16 * 4),
        column_(threadIdx.x % 16),
        warp_has_rows_(threadIdx.x / 32 * 8 < live_queries(work).size() * job.tiling.heads) {}

  RAPT_DEVICE void run() {
    if (threadIdx.x < kTile) find_query(threadIdx.x);
    const ListWalk<kTile, true> walk(job_, work_, reach_);
    for (int first = 0; first < 4 * vecs_in_row(job_); first += kColumns) {
      core::SoftmaxState<Real> states[4];
      Real o_accum[4][8] = {};
      for (int tile = walk.below(job_, reach_.key_tiles.end); walk.holds(tile);
           tile = walk.below(job_, tile)) {
        __syncthreads();
        if (threadIdx.x < kTile) find_key(threadIdx.x, walk.key_tile(job_, tile));
        // S = QK, and then P.
        Real dots[4][4] = {};
        __syncthreads();
        const core::Problem& problem = job_.problem;
#pragma unroll 1
        for (int part = 0; part < 1 + problem.has_qv(); ++part)
          multiply_keys(dots, part == 0 ? problem.q : problem.qv,
                        part == 0 ? memory_.q : memory_.qv, part == 0 ? problem.k : problem.v,
                        part == 0 ? memory_.k : memory_.v,
                        part == 0 ? problem.qk_dim : problem.v_dim);
        Real rescale[4];
#pragma unroll
        for (int r = 0; r < 4; ++r) rescale[r] = compute_p(dots[r], first_row_ + r, states[r]);
        // O += PV. The tile is summed apart first, which keeps float32 accurate over millions of
        // keys.
        Real tile_accum[4][8] = {};
        multiply_values(tile_accum, first);
#pragma unroll
        for (int r = 0; r < 4; ++r)
#pragma unroll
          for (int c = 0; c < 8; ++c) o_accum[r][c] = o_accum[r][c] * rescale[r] + tile_accum[r][c];
      }
#pragma unroll
      for (int r = 0; r < 4; ++r)
#pragma unroll
        for (int side = 0; side < 2; ++side) {
          const int vec = first / 4 + 16 * side + column_;
          const Real* mine = o_accum[r] + 4 * side;
          if (vec < vecs_in_row(job_))
            store_row_part<Real, 1>(job_, work_, first_row_ + r, vec,
                                    {states[r], {mine[0], mine[1], mine[2], mine[3]}});
        }
    }
  }

 private:
  static RAPT_DEVICE Vec4<Real> vec_at(const Real& first) {
    return reinterpret_cast<const Vec4<Real>&>(first);
  }

  RAPT_DEVICE void find_query(int tile_row) {
    const Row row = find_row(job_, work_, tile_row);
    const bool live = row.exists && row.query < work_.sequence.queries;
    const auto find = [&](const core::Operand& operand, TileRows& rows) {
      rows.data[tile_row] =
          live ? core::query_offset(operand, work_.sequence, row.head, row.query) : kAbsent;
      if (Scaled && live)
        rows.scales[tile_row] =
            core::query_scale_offset(operand, work_.sequence, row.head, row.query);
    };
    find(job_.problem.q, memory_.q);
    find(job_.problem.qv, memory_.qv);
    memory_.scorers[tile_row] =
        live ? core::RowScorer<Real>(job_.problem, work_.sequence, row.head, row.query)
             : core::RowScorer<Real>();
  }

  RAPT_DEVICE void find_key(int row, int tile) {
    const int32_t key = memory_.keys[row] = reach_.key_in(job_, tile, row, reach_.by_any);
    memory_.k.data[row] = memory_.v.data[row] = kAbsent;
    if (key == core::kNoKey) return;
    const core::KeyPlace place = core::find_key(job_.problem, work_.sequence, key);
    const auto find = [&](const core::Operand& operand, TileRows& rows) {
      rows.data[row] = core::key_offset(operand, place, work_.kv_head);
      if constexpr (Scaled)
        rows.scales[row] = core::scale_offset(operand, work_.sequence.index, place.outer,
                                              work_.kv_head, place.token);
    };
    find(job_.problem.k, memory_.k);
    find(job_.problem.v, memory_.v);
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
                                     const TileRows& rows, int first_row, int first_column,
                                     int dim) {
    const int column = threadIdx.x % Width;
    constexpr int kAtOnce = kThreads / Width;
    Real loaded[Rows / kAtOnce];
#pragma unroll
    for (int i = 0; i < Rows / kAtOnce; ++i) {
      const int index = first_row + i * kAtOnce + threadIdx.x / Width;
      const int64_t row = rows.data[index];
      loaded[i] = row != kAbsent && first_column + column < dim
                      ? load(operand, row, rows.scales[index], first_column + column)
                      : 0;
    }
#pragma unroll
    for (int i = 0; i < Rows / kAtOnce; ++i)
      to[i * kAtOnce + threadIdx.x / Width][column] = loaded[i];
  }

  // Adds q.k, or qv.v.
  RAPT_DEVICE void multiply_keys(Real (&dots)[4][4], const core::Operand& q, const TileRows& q_rows,
                                 const core::Operand& k, const TileRows& k_rows, int dim) {
    auto& [queries, keys] = memory_.operands;
    for (int first = 0; first < dim; first += kSlice) {
      load_slice<kSlice>(queries, q, q_rows, 0, first, dim);
      load_slice<kSlice>(keys, k, k_rows, 0, first, dim);
      __syncthreads();
#pragma unroll 2
      for (int d = 0; d < (warp_has_rows_ ? kSlice : 0); d += 4)
#pragma unroll
        for (int k = 0; k < 4; ++k) {
          const Vec4<Real> key = vec_at(keys[16 * k + column_][d]);
#pragma unroll
          for (int r = 0; r < 4; ++r) {
            const Vec4<Real> query = vec_at(queries[first_row_ + r][d]);
#pragma unroll
            for (int i = 0; i < 4; ++i) dots[r][k] += query.values[i] * key.values[i];
          }
        }
      __syncthreads();
    }
  }

  // The online softmax. Leaves the row's P in shared memory, and returns its rescale factor.
  RAPT_DEVICE Real compute_p(Real (&scores)[4], int row, core::SoftmaxState<Real>& state) {
    Real row_max = state.empty() ? kLowest : state.row_max;
#pragma unroll
    for (int k = 0; k < 4; ++k) {
      scores[k] =
          memory_.scorers[row].score(job_.problem, scores[k], memory_.keys[16 * k + column_]);
      row_max = fmax(row_max, scores[k]);
    }
    for (int distance = 1; distance < 16; distance *= 2)
      row_max = fmax(row_max, __shfl_xor_sync(kWholeWarp, row_max, distance));
    Real sum = 0;
#pragma unroll
    for (int k = 0; k < 4; ++k) sum += memory_.p[row][16 * k + column_] = exp(scores[k] - row_max);
    for (int distance = 1; distance < 16; distance *= 2)
      sum += __shfl_xor_sync(kWholeWarp, sum, distance);
    const Real rescale = state.rescale_to(row_max);
    state = {row_max, state.row_sum * rescale + sum};
    return rescale;
  }

  RAPT_DEVICE void multiply_values(Real (&o_accum)[4][8], int first_column) {
    for (int first = 0; first < kTile; first += kSlice) {
      if (first > 0) __syncthreads();
      load_slice<kColumns>(memory_.values, job_.problem.v, memory_.v, first, first_column,
                           job_.problem.v_dim);
      __syncthreads();
#pragma unroll
      for (int side = 0; side < 2; ++side) {
        if (!warp_has_rows_ || first_column + 64 * side >= job_.problem.v_dim) break;
#pragma unroll 2
        for (int key = 0; key < kSlice; key += 4)
#pragma unroll
          for (int r = 0; r < 4; ++r) {
            const Vec4<Real> p = vec_at(memory_.p[first_row_ + r][first + key]);
#pragma unroll
            for (int k = 0; k < 4; ++k) {
              const Vec4<Real> values = vec_at(memory_.values[key + k][64 * side + 4 * column_]);
#pragma unroll
              for (int i = 0; i < 4; ++i)
                o_accum[r][4 * side + i] += p.values[k] * values.values[i];
            }
          }
      }
    }
  }

  const Job& job_;
  const core::WorkTile& work_;
  const Reach& reach_;
  SharedStorage<Real>& memory_;
  const int first_row_;
  const int column_;
  const bool warp_has_rows_;
};

}  // namespace rapt::cuda::generic
