// How a decode's results come together: over the warps of a block or a cluster, and over the parts
// of a cut lane. Eight threads share a row, each with every eighth four of its columns.
#pragma once

#include "cuda/kernels/sm80_decode_route.cuh"
#include "cuda/ptx/cluster.cuh"
#include "cuda/tile/combine.cuh"
#include "cuda/tile/fragment.cuh"

namespace rapt::cuda::decode {

template <int VDim>
inline constexpr int kFours = VDim / (4 * kFoursApart);

// The rows of a work that this block of its cluster stores.
RAPT_DEVICE core::Range rows_of_block(const Arguments& arguments, const core::Work& work) {
  return arguments.teams.part_of({0, work.queries.size() * arguments.job.tiling.heads}, blockIdx.x);
}

// It takes the place of any stages in shared memory.
template <int VDim>
struct Meeting {
  float values[kWarps][16][VDim + 8];
  core::RowWeight<float> weights[kWarps][16];

  // A thread's columns of a row, over the warps that have it.
  RAPT_DEVICE Piece<float, kFours<VDim>> sum(uint32_t row, int four, int row_warp_bits) const {
    Piece<float, kFours<VDim>> pieces[kWarps];
#pragma unroll
    for (int i = 0; i < kWarps; ++i) {
      const uint32_t wanted = row / 16 + (i << row_warp_bits);
      const uint32_t warp = wanted < kWarps ? wanted : row / 16;
      const auto weight = reinterpret_cast<const float2&>(weights[warp][row % 16]);
      pieces[i].weight = {weight.x, wanted < kWarps ? weight.y : 0};
#pragma unroll
      for (int n = 0; n < kFours<VDim>; ++n)
        reinterpret_cast<Four<float>&>(pieces[i].values[4 * n]) =
            reinterpret_cast<const Four<float>*>(values[warp][row % 16])[four + n * kFoursApart];
    }
    return Piece<float, kFours<VDim>>::sum(pieces);
  }
};

// Neighbouring lanes fetch the same columns from each block of the cluster.
template <int VDim, class Body>
RAPT_DEVICE void meet_and_store(const Arguments& arguments, const core::Work& work,
                                const Body& body, Meeting<VDim>& meeting) {
  const Job& job = arguments.job;
  const core::Teams& teams = arguments.teams;
  const int warp = warp_id();
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    if (8 * half >= job.tiling.rows()) break;
    meeting.weights[warp][lane_row(0, half)] = body.weight(half);
    body.write_sums(half, meeting.values[warp][lane_row(0, half)]);
  }
  const core::Range rows = rows_of_block(arguments, work);
  const uint32_t way = teams.rank_of(threadIdx.x);
  const int four = (threadIdx.x >> teams.cluster_bits) % kFoursApart;
  const int row_bits = 3 + teams.cluster_bits;
  const Meeting<VDim>& theirs = ptx::in_block(meeting, way);
  teams.cluster_bits > 0 ? ptx::sync_cluster() : __syncthreads();
#pragma unroll 1
  for (int first = rows.begin + (32 * warp >> row_bits); first < rows.end;
       first += kThreads >> row_bits) {
    const int row = first + (lane_id() >> row_bits);
    const auto piece = theirs.sum(min(row, rows.end - 1), four, arguments.row_warp_bits)
                           .over_lanes(kWholeWarp, teams.cluster_size());
    if (way == 0 && row < rows.end && four < fours_in_row(job))
      store_piece(job, work, row, four, piece);
    __syncwarp();
  }
  if (teams.cluster_bits > 0) ptx::arrive_in_cluster();
  __syncthreads();
}

// Afterwards the meeting's memory and the segment's are free.
RAPT_DEVICE void leave_meeting(const Arguments& arguments) {
  __syncthreads();
  if (arguments.teams.cluster_bits > 0) ptx::await_cluster();
}

// This thread's part of combining some rows of a cut lane, as number `thread` of `threads`.
template <int VDim>
RAPT_DEVICE void combine_segment(const Job& job, const core::Segment& segment, core::Range rows,
                                 int thread, int threads) {
  constexpr int kAtOnce = 32 / core::greater(kFours<VDim>, 4);
  const core::Work& work = segment.work;
  rows.end = min(rows.end, live_queries(work).size() * job.tiling.heads);
  int way_bits = 0;
  while (way_bits < kMostWayBits && 4 << way_bits < work.parts &&
         2 * kFoursApart * rows.size() << way_bits <= threads)
    ++way_bits;
  const int four = (thread >> way_bits) % kFoursApart;
  if (four >= fours_in_row(job)) return;
#pragma unroll 1
  for (int tile_row = rows.begin + (thread >> (way_bits + 3)); tile_row < rows.end;
       tile_row += threads >> (way_bits + 3)) {
    const Row row = find_row(job, work, tile_row);
    combine_fours<float, kAtOnce, kFours<VDim>>(
        job, work.sequence, row.head, row.query,
        {segment.first_slot + tile_row, job.tiling.rows(), work.parts}, four, 1 << way_bits);
  }
}

// For lanes too large for one block to combine quickly: each part's worker takes some rows.
template <int VDim>
__global__ __launch_bounds__(kThreads) void combine_cuts(
    const __grid_constant__ Arguments arguments) {
  ptx::await_earlier_kernels(arguments);
  const core::Segment segment = arguments.cuts[blockIdx.x];
  if (segment.work.parts > 1)
    combine_segment<VDim>(arguments.job, segment, {0, INT32_MAX},
                          segment.part * kThreads + threadIdx.x, segment.work.parts * kThreads);
}

}  // namespace rapt::cuda::decode
