// How a decode's results come together: over the warps of a block or a cluster, and over the parts
// of a cut lane. A thread has four columns of a row. This code runs once, at five cycles an
// instruction, so it is kept short and nearly free of branches.
#pragma once

#include "cuda/collective/combine.cuh"
#include "cuda/collective/fragment.cuh"
#include "cuda/ptx/cluster.cuh"
#include "cuda/scheduler/decode_scheduler.cuh"

namespace rapt::cuda::decode {

inline constexpr int kMostClusterRows = 8;

template <int VDim>
inline constexpr int kFours = VDim / 4;

// The rows of a work that this block of its cluster stores.
RAPT_DEVICE core::Range rows_of_block(const Arguments& arguments, const core::WorkTile& work) {
  return arguments.teams.part_of({0, work.queries.size() * arguments.job.tiling.heads}, blockIdx.x);
}

// Calls visit(row, four) for this thread's places in some rows.
template <int VDim, class Visit>
RAPT_DEVICE void for_each_four(const Job& job, core::Range rows, Visit visit) {
#pragma unroll 1
  for (uint32_t at = rows.begin * kFours<VDim> + threadIdx.x; at < rows.end * kFours<VDim>;
       at += kThreads)
    if (const int four = at % kFours<VDim>; four < fours_in_row(job))
      visit(at / kFours<VDim>, four);
}

// It takes the place of any stages in shared memory.
template <int VDim>
struct Meeting {
  struct Row {
    alignas(16) float values[VDim];
    alignas(8) core::SoftmaxState<float> weight;
    float padding[6];
  };

  Row of_warps[kWarps * 16];

  // Four columns of a row, over the first `count` of four copies of it.
  template <class Copy>
  static RAPT_DEVICE Piece<float> sum(int four, uint32_t count, Copy copy) {
    Piece<float> pieces[4];
#pragma unroll
    for (uint32_t i = 0; i < 4; ++i) {
      const Row& row = copy(i < count ? i : 0);
      const auto weight = reinterpret_cast<const float2&>(row.weight);
      pieces[i].weight = {weight.x, i < count ? weight.y : 0};
      reinterpret_cast<Four<float>&>(pieces[i].values) =
          reinterpret_cast<const Four<float>*>(row.values)[four];
    }
    return Piece<float>::sum(pieces);
  }
};

template <int VDim, class Body>
RAPT_DEVICE void meet_and_store(const Arguments& arguments, const core::WorkTile& work,
                                const Body& body, Meeting<VDim>& meeting) {
  using Row = typename Meeting<VDim>::Row;
  const Job& job = arguments.job;
  const core::CtaGroups& teams = arguments.teams;
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    if (8 * half >= job.tiling.rows()) break;
    Row& row = meeting.of_warps[lane_row(threadIdx.x / 32 * 16, half)];
    row.weight = body.weight(half);
    body.write_sums(half, row.values);
  }
  __syncthreads();
  const auto over_warps = [&](uint32_t row, int four) {
    return meeting.sum(four, kWarps >> arguments.row_warp_bits, [&](uint32_t i) -> const Row& {
      return meeting.of_warps[row + (16 * i << arguments.row_warp_bits)];
    });
  };
  if (teams.cluster_bits == 0) {
    for_each_four<VDim>(job, rows_of_block(arguments, work), [&](int row, int four) {
      store_piece(job, work, row, four, over_warps(row, four));
    });
    return;
  }

  // A cluster has so few rows that the block's sums fit behind the first warp's.
  Row* of_block = meeting.of_warps + kMostClusterRows;
  for_each_four<VDim>(job, {0, job.tiling.rows()}, [&](int row, int four) {
    const Piece<float> piece = over_warps(row, four);
    if (four == 0) of_block[row].weight = piece.weight;
    reinterpret_cast<Four<float>*>(of_block[row].values)[four] =
        reinterpret_cast<const Four<float>&>(piece.values);
  });
  __syncwarp();
  ptx::sync_cluster();
  for_each_four<VDim>(job, rows_of_block(arguments, work), [&](int row, int four) {
    store_piece(job, work, row, four,
                meeting.sum(four, teams.cluster_size(), [&](uint32_t rank) -> const Row& {
                  return ptx::in_block(of_block[row], rank);
                }));
  });
  __syncwarp();
  ptx::arrive_in_cluster();
}

// Brings some memory into the L1, all at once.
RAPT_DEVICE uint32_t touch(const void* first, uint32_t bytes) {
  constexpr uint32_t kSector = 32;
  constexpr uint32_t kAtOnce = 16;
  uint32_t junk = 0;
#pragma unroll 1
  for (uint32_t byte = threadIdx.x * kSector; byte < bytes; byte += kAtOnce * kThreads * kSector) {
#pragma unroll
    for (uint32_t i = 0; i < kAtOnce; ++i)
      junk ^= ptx::load_byte_if(i * kThreads * kSector < bytes - byte,
                                static_cast<const char*>(first) + byte + i * kThreads * kSector);
  }
  return junk;
}

// Finishes the block's rows of a cut lane, whose other parts have all been written.
template <int VDim>
RAPT_DEVICE void gather_parts(const Arguments& arguments, const core::WorkRange& segment) {
  const Job& job = arguments.job;
  const core::WorkTile& work = segment.work;
  const uint32_t parts = work.splits;
  const uint32_t part_slots = job.tiling.rows();
  const uint32_t fours = fours_in_row(job);
  const auto* weights = static_cast<const float2*>(job.partials.weights) + segment.first_slot;
  const auto* values = static_cast<const float4*>(job.partials.values) + segment.first_slot * fours;
  const uint32_t slots = parts * part_slots;
  const uint32_t junk = __float_as_uint(weights[min(4 * threadIdx.x, slots - 1)].x);
  ptx::use(junk ^ touch(values, slots * fours * sizeof(float4)));

  core::Range rows = rows_of_block(arguments, work);
  rows.end = min(rows.end, live_queries(work).size() * job.tiling.heads);
  for_each_four<VDim>(job, rows, [&](uint32_t tile_row, int four) {
    Piece<float> pieces[5];
#pragma unroll 1
    for (uint32_t first = 0; first < parts; first += 4) {
#pragma unroll
      for (uint32_t i = 0; i < 4; ++i) {
        const uint32_t slot = min(first + i, parts - 1) * part_slots + tile_row;
        const float2 weight = weights[slot];
        pieces[i + 1].weight = {weight.x, first + i < parts ? weight.y : 0};
        reinterpret_cast<float4&>(pieces[i + 1].values) = values[slot * fours + four];
      }
      pieces[0] = Piece<float>::sum(pieces);
    }
    const Row row = find_row(job, work, tile_row);
    store_finished(job, work.sequence, row.head, row.query, four, pieces[0]);
  });
}

// For lanes too large for one block to gather quickly: each part's worker takes some rows. Eight
// threads share a row, each with every eighth four of its columns.
template <int VDim>
__global__ __launch_bounds__(kThreads) void combine_cuts(
    const __grid_constant__ Arguments arguments) {
  constexpr int kOwnFours = kFours<VDim> / kFoursApart;
  constexpr int kAtOnce = 32 / core::greater(kOwnFours, 4);
  const Job& job = arguments.job;
  ptx::pdl_trigger_and_wait(arguments);
  const core::WorkRange segment = arguments.cuts[blockIdx.x];
  const core::WorkTile& work = segment.work;
  if (work.splits <= 1) return;
  const int thread = segment.part * kThreads + threadIdx.x;
  const int threads = work.splits * kThreads;
  const int rows = live_queries(work).size() * job.tiling.heads;
  int way_bits = 0;
  while (way_bits < kMostWayBits && 4 << way_bits < work.splits &&
         2 * kFoursApart * rows << way_bits <= threads)
    ++way_bits;
  const int four = (thread >> way_bits) % kFoursApart;
  if (four >= fours_in_row(job)) return;
#pragma unroll 1
  for (int tile_row = thread >> (way_bits + 3); tile_row < rows;
       tile_row += threads >> (way_bits + 3)) {
    const Row row = find_row(job, work, tile_row);
    combine_fours<float, kAtOnce, kOwnFours>(
        job, work.sequence, row.head, row.query,
        {segment.first_slot + tile_row, job.tiling.rows(), work.splits}, four, 1 << way_bits);
  }
}

}  // namespace rapt::cuda::decode
