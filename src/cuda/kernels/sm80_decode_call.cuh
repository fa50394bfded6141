// How many blocks share a decode, and its launch.
#pragma once

#include <bit>

#include "cuda/host/tensor_cores.hpp"
#include "cuda/kernels/sm80_decode.cuh"

namespace rapt::cuda::decode {

// The most partial values that one block adds up sooner than a second launch would.
inline constexpr int64_t kMostCombinedAlone = 20000;

// The longest that a sequence's queries are likely to be. A packed batch can be longer only if some
// of its sequences are empty, and then takes more tiles.
inline int32_t likely_queries(const core::Problem& problem) {
  const int64_t others = problem.queries.storage == core::Storage::packed ? problem.batch - 1 : 0;
  return static_cast<int32_t>(
      core::clamp<int64_t>(problem.queries.capacity - others, 1, core::kMaxTokens));
}

template <class V>
struct Call {
  using Shape = decode::Shape<V>;
  PreparedJob prepared;
  core::Teams teams;
  core::Segment* cuts = nullptr;

  Call(const core::Problem& problem, const core::Device& device, void* workspace)
      : prepared(
            problem,
            core::make_decode_tiling(problem, likely_queries(problem), kMostRows, Shape::kKeys),
            workspace) {
    const int blocks = resident_blocks(device, Shape::kSharedBytes, 2);
    if (problem.num_splits > 0)
      prepared.schedule(device, blocks);
    else
      share_out(problem, blocks);
  }

  void share_out(const core::Problem& problem, int blocks) {
    const core::Tiling& tiling = prepared.job.tiling;
    const int64_t lane_cells = core::ceil_div<int64_t>(problem.keys.capacity, tiling.keys);
    const int64_t query_tiles =
        int64_t{problem.batch} * core::ceil_div(likely_queries(problem), tiling.tokens);
    teams = core::form_teams(tiling, query_tiles, lane_cells, blocks);
    if (lane_cells <= 1 || teams.count == 1) return;

    prepared.reserve_partials(core::share_slots(tiling, teams));
    const int64_t likely_parts =
        core::ceil_div<int64_t>(teams.blocks(), query_tiles * tiling.head_groups);
    if (core::greater<int64_t>(likely_parts, 8) * tiling.rows() * problem.v_dim <=
        kMostCombinedAlone)
      prepared.reserve_counters(teams.blocks());
    else
      cuts = prepared.arena.take<core::Segment>(2 * teams.blocks());
  }

  void run(const core::Launch& launch) const {
    const unsigned row_warps = core::ceil_div(prepared.job.tiling.rows(), 16);
    const Arguments arguments{prepared.job, teams, cuts,
                              static_cast<int32_t>(std::bit_width(row_warps - 1)),
                              is_usual(prepared.job.problem)};
    Grid grid = prepared.grid(kThreads, Shape::kSharedBytes);
    if (teams.count > 0) grid.blocks = teams.blocks();
    prepared.run(launch, [&] { launch_kernel<sm80_decode<V>>(grid, arguments, launch); });
    if (cuts != nullptr)
      launch_kernel<combine_cuts<V::kVDim>>({2 * grid.blocks, kThreads}, arguments, launch);
  }
};

extern const Launcher for_8_bit_inputs;

}  // namespace rapt::cuda::decode
