// How many blocks share a decode, and its launch.
#pragma once

#include <bit>

#include "cuda/runtime/devices.hpp"
#include "cuda/runtime/tensor_cores.hpp"
#include "cuda/sm80/decode/kernel.cuh"

namespace rapt::cuda::decode {

// The most turns of the gathering loop that one block takes sooner than a second launch would end.
inline constexpr int64_t kMostGatheringTurns = 20;

// Tensor cores round each addition toward zero, which over more keys would show in float16.
inline constexpr int64_t kMostKeysInPart = 1 << 19;

// Later chips have them too, but only this one has run them.
inline bool has_clusters(const core::Device& device) {
  return device.architecture == 90 && has_machine_code_for(90);
}

// The longest that a sequence's queries are likely to be. A packed batch can be longer only if some
// of its sequences are empty, and then takes more tiles.
inline int32_t likely_queries(const core::Problem& problem) {
  const int64_t others = problem.queries.storage == core::Storage::packed ? problem.batch - 1 : 0;
  return static_cast<int32_t>(
      core::clamp<int64_t>(problem.queries.capacity - others, 1, core::kMaxTokens));
}

template <class Body>
struct Call {
  PreparedJob prepared;
  core::CtaGroups teams;
  core::FixedSplit seats;
  core::WorkRange* cuts = nullptr;

  Call(const core::Problem& problem, const core::Device& device, void* workspace)
      : prepared(problem,
                 core::make_decode_tiling(problem, likely_queries(problem), kMostRows, Body::kKeys),
                 workspace) {
    const int blocks = resident_blocks(device, kSharedBytes<Body>, Body::kResidentBlocks);
    if (problem.num_splits == 0) {
      share_out(problem, device, blocks);
      return;
    }
    const auto fewest_parts = core::lesser<int64_t>(
        core::ceil_div(problem.keys.capacity, kMostKeysInPart), core::kMaxSplits);
    prepared.job.problem.num_splits =
        core::greater(problem.num_splits, static_cast<int32_t>(fewest_parts));
    prepared.schedule(device, blocks);
  }

  void share_out(const core::Problem& problem, const core::Device& device, int blocks) {
    const core::Tiling& tiling = prepared.job.tiling;
    const int64_t lane_cells = core::ceil_div<int64_t>(problem.keys.capacity, tiling.keys);
    const int64_t query_tiles =
        int64_t{problem.batch} * core::ceil_div(likely_queries(problem), tiling.tokens);
    const int64_t lanes = query_tiles * tiling.head_groups;
    teams = core::form_teams(tiling, query_tiles, lane_cells, blocks);
    if (has_clusters(device) && tiling.rows() <= kMostClusterRows)
      prefer_clusters(device, query_tiles, lane_cells);
    if (is_usual(problem)) seats = core::make_seats(problem, tiling, teams, Body::kCutCells);
    if (!problem.keys.lens && !seats.suit(teams, lane_cells, lane_cells * problem.batch))
      seats = {};
    const bool whole_lanes = core::kEqualLengths.serves(problem) && lanes % teams.workers() == 0;
    if (lane_cells <= 1 || teams.count == 1 || whole_lanes) return;

    prepared.reserve_partials(core::share_slots(tiling, teams));
    // Among ragged lanes, the longest may have many more parts than the mean.
    const int64_t likely_parts =
        core::greater<int64_t>(core::ceil_div<int64_t>(teams.workers(), lanes),
                               core::kEqualLengths.serves(problem) ? 1 : 8);
    if (gathering_turns(core::lesser(likely_parts, lane_cells)) <= kMostGatheringTurns)
      prepared.reserve_counters(teams.blocks());
    else
      cuts = prepared.arena.take<core::WorkRange>(2 * teams.workers());
  }

  [[nodiscard]] int64_t gathering_turns(int64_t parts) const {
    const int rows = core::ceil_div<int>(prepared.job.tiling.rows(), teams.cluster_size());
    return core::ceil_div(rows * kFours<Body::V::kVDim>, kThreads) *
           (core::ceil_div<int64_t>(parts, 4) + 1);
  }

  // A cluster adds up its parts far sooner than separate blocks do, but its size is a power of 2,
  // so some of the GPU may idle. A lane of several clusters pays for both ways of adding up, which
  // is worth it only where a short lane would leave the GPU nearly empty.
  void prefer_clusters(const core::Device& device, int64_t query_tiles, int64_t lane_cells) {
    constexpr uint32_t kMostCutLanes = 16;
    constexpr uint32_t kMostClustersInLane = 16;
    const core::Tiling& tiling = prepared.job.tiling;
    const int64_t cells = query_tiles * tiling.head_groups * lane_cells;
    const int64_t affordable = cells * 8 / (7 * teams.blocks()) + Body::kCutCells;
    for (uint32_t bits = kMostClusterBits; bits > 0; --bits) {
      if (lane_cells <= 1 << (bits - 1)) continue;
      const core::CtaGroups clusters =
          core::form_cluster_teams(tiling, query_tiles, lane_cells, bits,
                                   resident_clusters<sm80_decode<Body>>(grid(bits), device));
      if (clusters.count == 0) continue;
      const bool few_lanes = clusters.lanes * clusters.members() <= kMostCutLanes &&
                             clusters.count <= kMostClustersInLane * clusters.lanes;
      if ((clusters.count == clusters.lanes || few_lanes) &&
          cells <= affordable * clusters.blocks()) {
        teams = clusters;
        return;
      }
    }
  }

  [[nodiscard]] Grid grid(uint32_t cluster_bits) const {
    Grid grid = prepared.grid(kThreads, kSharedBytes<Body>);
    if (teams.count > 0) grid.blocks = teams.blocks();
    grid.cluster_bits = static_cast<int>(cluster_bits);
    return grid;
  }

  void run(const core::Launch& launch) const {
    const unsigned row_warps = core::ceil_div(prepared.job.tiling.rows(), 16);
    const Arguments arguments{prepared.job,
                              teams,
                              seats,
                              cuts,
                              static_cast<int32_t>(std::bit_width(row_warps - 1)),
                              is_usual(prepared.job.problem)};
    prepared.run(launch, [&] {
      launch_kernel<sm80_decode<Body>>(grid(teams.cluster_bits), arguments, launch);
    });
    if (cuts != nullptr)
      launch_kernel<combine_cuts<Body::V::kVDim>>({2 * teams.workers(), kThreads}, arguments,
                                                  launch);
  }
};

// For a body that comes as a std::type_identity.
template <class Named>
using NamedCall = Call<typename Named::type>;

// Each is compiled in a file of its own.
extern const Launcher direct;
extern const Launcher staged;
extern const Launcher staged_8_bit;

}  // namespace rapt::cuda::decode
