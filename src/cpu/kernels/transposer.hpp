// Moves a panel's queries into the lanes, and its results out of them. With few keys this is much
// of the work, so rows go straight from and to their tensors where they can.
#pragma once

#include "cpu/kernels/panel.hpp"

namespace rapt::cpu {

template <class S>
class Transposer {
  using Real = typename S::Real;
  using Vec = typename S::Vec;

 public:
  const int32_t k_depth;  // lanes in a row of q or k, padded
  const int32_t depth;    // those, and then the lanes of qv
  const int32_t dims;     // of v, padded

  Transposer(const Tile<S>& tile, Arena& arena)
      : k_depth(depth_of<S>(tile.q.dims)),
        depth(k_depth + depth_of<S>(tile.qv.dims)),
        dims(round_up(tile.problem.v_dim, greater(S::kLanes, kMostBroadcasts))),
        tile_(tile),
        problem_(tile.problem),
        stride_(row_stride<Real>(greater(depth, dims))),
        staged_(arena.take<Real>(S::kLanes * stride_)) {}

  // Spare lanes repeat the last row.
  [[gnu::noinline]] void load_queries(const PanelState<S>& panel) const {
    load(tile_.q, panel, panel.queries);
    if (tile_.qv.dims > 0) load(tile_.qv, panel, panel.queries + int64_t{k_depth} * panel.width());
  }

  [[gnu::noinline]] void store_results(const PanelState<S>& panel) const {
    for (Range left = panel.rows; !left.empty();) {
      const Range rows = take_block(left, S::kLanes);
      const int32_t first = rows.begin - panel.rows.begin;
      const Results results{rows, panel.o_accum + first, panel.width(), panel.row_max + first,
                            panel.row_sum + first};
      if (!write_directly(results)) store_by_row(results);
    }
  }

 private:
  // Of one vector of rows.
  struct Results {
    Range rows;
    const Real* o_accum;
    int64_t width;
    const Real* row_max;
    const Real* row_sum;
  };

  void load(const QueryRows<S>& part, const PanelState<S>& panel, Real* to) const {
    const bool in_place = !core::is_quantized(part.operand) &&
                          fills_vectors(part.operand, part.dims, S::kLanes * S::kPerLane);
    for (Range left = panel.rows; !left.empty(); to += S::kLanes) {
      const Range rows = take_block(left, S::kLanes);
      const RowAddress* from = part.at + rows.begin;
      RowAddress staged[S::kLanes];
      if (!in_place) {
        part.stage(rows, staged_, stride_);
        from = list_staged(rows.size(), staged);
      }
      with_operand_reader<S>(in_place ? part.operand.element : S::kElement, [&](auto reader) {
        into_lanes(reader, from, depth_of<S>(part.dims), to, panel.width());
      });
    }
  }

  const RowAddress* list_staged(int32_t count, RowAddress (&rows)[S::kLanes]) const {
    for (int32_t lane = 0; lane < S::kLanes; ++lane)
      rows[lane] = reinterpret_cast<RowAddress>(staged_ + lesser(lane, count - 1) * stride_);
    return rows;
  }

  // False, with nothing written, unless the rows are complete and fill vectors of the output. Spare
  // lanes write the last row again.
  [[nodiscard]] bool write_directly(const Results& results) const {
    if (!tile_.completes_rows() || problem_.v_dim % S::kLanes != 0) return false;
    int32_t empty = 0;
    for (int32_t lane = 0; lane < S::kLanes; ++lane) empty |= results.row_sum[lane] == 0;
    return empty == 0 && with_writer<S>(problem_.out, [&](auto writer) {
             out_of_lanes(writer, results, output_factors(results),
                          tile_.out_rows + results.rows.begin);
           });
  }

  [[nodiscard]] RAPT_SHARED Vec output_factors(const Results& results) const {
    if (tile_.job.output_only) return 1 / S::load(results.row_sum);
    Real factors[S::kLanes];
    for (int32_t lane = 0; lane < S::kLanes; ++lane)
      factors[lane] = tile_.output_factor(results.rows.begin + lane,
                                          {results.row_max[lane], results.row_sum[lane]});
    return S::load(factors);
  }

  void store_by_row(const Results& results) const {
    RowAddress staged[S::kLanes];
    out_of_lanes(Writer<S, S::kElement>{}, results, S::splat(1), list_staged(S::kLanes, staged));
    for (int32_t row = 0; row < results.rows.size(); ++row)
      tile_.store_result(results.rows.begin + row, {results.row_max[row], results.row_sum[row]},
                         staged_ + row * stride_);
  }

  template <class AnyReader>
  [[gnu::noinline]] void into_lanes(AnyReader /*unused*/, const RowAddress* __restrict from,
                                    int32_t lanes, Real* __restrict to, int64_t width) const {
    const int64_t bytes = lanes / S::kLanes * AnyReader::kBytes;
    for (int64_t at = 0; at < bytes; at += AnyReader::kBytes, to += S::kLanes * width)
      transpose<S>([=](int row) RAPT_INLINED { return AnyReader::load(from[row] + at); },
                   [=](int dim, Vec value) RAPT_INLINED { S::store(to + dim * width, value); });
  }

  template <class AnyWriter>
  [[gnu::noinline]] void out_of_lanes(AnyWriter /*unused*/, const Results& results, Vec factors,
                                      const RowAddress* __restrict to) const {
    const int64_t bytes = ceil_div(problem_.v_dim, S::kLanes) * AnyWriter::kBytes;
    const int64_t width = results.width;
    const Real* from = results.o_accum;
    for (int64_t at = 0; at < bytes; at += AnyWriter::kBytes, from += S::kLanes * width)
      transpose<S>([=](int dim) RAPT_INLINED { return S::load(from + dim * width) * factors; },
                   [=](int row, Vec value) RAPT_INLINED {
                     AnyWriter::store(const_cast<std::byte*>(to[row]) + at, value);
                   });
  }

  const Tile<S>& tile_;
  const core::Problem& problem_;
  int64_t stride_;
  Real* staged_;  // one vector of rows
};

}  // namespace rapt::cpu
