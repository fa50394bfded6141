// How a decode block finds its work, and how cut lanes are put together again.
#pragma once

#include "core/shares.hpp"
#include "cuda/tile/batch_scan.cuh"
#include "cuda/tile/combine.cuh"

namespace rapt::cuda::decode {

inline constexpr int kWarps = 4;
inline constexpr int kThreads = 32 * kWarps;

struct Arguments {
  Job job;
  core::Teams teams;  // a count of 0 follows job.schedule in place of equal shares
  // If set, each block leaves its two cut segments here for combine_cuts. Otherwise the block that
  // finishes a lane last combines it.
  core::Segment* cuts = nullptr;
  int32_t row_warp_bits =
      0;               // 2^this warps lie side by side along the rows; the rest share the keys
  bool usual = false;  // whether as_usual changes nothing
};

// The problem with all that a usual decode lacks set to constants, which spares find_sequence most
// of its instructions.
RAPT_SHARED core::Problem as_usual(core::Problem problem) {
  problem.queries = {core::Storage::dense, static_cast<uint16_t>(problem.queries.capacity), {}, {}};
  problem.keys.storage = core::Storage::dense;
  problem.kv_starts = problem.q_offsets = {};
  problem.left = core::kOpenWindow;
  problem.bottom_right = true;
  problem.mask.queries = problem.mask.keys = core::kMaxTokens;
  return problem;
}

inline bool is_usual(const core::Problem& problem) {
  return problem.queries.storage == core::Storage::dense && !problem.queries.lens &&
         problem.queries.capacity <= UINT16_MAX && problem.keys.storage != core::Storage::packed &&
         !problem.kv_starts && problem.bottom_right && problem.left == core::kOpenWindow &&
         !problem.mask;
}

// Hands a block its segments, in shared memory. One thread, the guide, holds the block's place.
template <int Keys>
class Route {
 public:
  RAPT_DEVICE explicit Route(const Arguments& arguments) {
    if (arguments.teams.count > 0) {
      guide_ = find_share(arguments);
      return;
    }
    guide_ = threadIdx.x == 0;
    if (guide_) item() = blockIdx.x;
  }

  RAPT_DEVICE bool advance(const Arguments& arguments) const {
    const Job& job = arguments.job;
    bool more = false;
    if (guide_ && arguments.teams.count > 0) {
      core::ShareCursor place = cursor();
      more = !place.done();
      if (more) {
        segment() = place.next(job.problem, tiling_with<Keys>(job), arguments.teams, blockIdx.x);
        cursor() = place;
      }
    } else if (guide_ && item() < job.items()) {
      more = true;
      segment().work = job.work(item());
      item() += gridDim.x;
    }
    return __syncthreads_or(more);
  }

  static RAPT_DEVICE core::Segment& segment() { return in_shared_memory<core::Segment>(); }

 private:
  static RAPT_DEVICE core::ShareCursor& cursor() { return in_shared_memory<core::ShareCursor>(); }
  static RAPT_DEVICE int64_t& item() { return in_shared_memory<int64_t>(); }

  // Every block counts the batch's cells for itself, a run of sequences to each thread. Returns
  // true in the one thread, if any, whose run holds the start of this block's share.
  static RAPT_DEVICE bool find_share(const Arguments& arguments) {
    const core::Problem& problem = arguments.job.problem;
    const core::Range mine = sequences_of_thread<kThreads>(problem.batch);
    core::ShareCursor place;
    uint32_t cells = 0;
    const auto count = [&](const core::Problem& as_read) {
      core::TokensBefore before = place.before = tokens_before<kThreads>(as_read, mine);
#pragma unroll 1
      for (int index = mine.begin; index < mine.end; ++index) {
        const core::Sequence sequence = core::find_sequence(as_read, index, before);
        const core::Cells own =
            core::cells_of(sequence, tiling_with<Keys>(arguments.job), arguments.teams);
        if (index == mine.begin) place.sequence = sequence, place.cells = own;
        cells += own.count;
        before = before + core::tokens_of(as_read, index);
      }
    };
    arguments.usual ? count(as_usual(problem)) : count(problem);
    uint32_t total = cells;
    if (problem.batch > 1) place.sequence_cell = scan_block<kThreads>(cells, total);
    place.take_share(total, arguments.teams, blockIdx.x);
    const bool holds = place.cell - place.sequence_cell < cells;
    if (holds) cursor() = place;
    return holds;
  }

  bool guide_;
};

// This thread's part of combining a cut lane, as number `thread` of `threads`.
template <int VDim, int AtOnce>
RAPT_DEVICE void combine_segment(const Job& job, const core::Segment& segment, int thread,
                                 int threads) {
  const core::Work& work = segment.work;
  const int fours = live_queries(work).size() * job.tiling.heads * (VDim / 4);
  int way_bits = 0;
  while (way_bits < kMostWayBits && AtOnce << way_bits < work.parts && fours << way_bits < threads)
    ++way_bits;
#pragma unroll 1
  for (uint32_t index = thread >> way_bits; index < fours; index += threads >> way_bits) {
    const int tile_row = index / (VDim / 4);
    const int four = index % (VDim / 4);
    const Row row = find_row(job, work, tile_row);
    if (four < fours_in_row(job))
      combine_four<float, AtOnce>(job, work.sequence, row.head, row.query,
                                  {segment.first_slot + tile_row, job.tiling.rows(), work.parts},
                                  four, 1 << way_bits);
  }
}

// For lanes too large for one block to combine quickly: each part's block takes a slice.
template <int VDim>
__global__ __launch_bounds__(kThreads) void combine_cuts(
    const __grid_constant__ Arguments arguments) {
  ptx::await_earlier_kernels(arguments);
  const core::Segment segment = arguments.cuts[blockIdx.x];
  if (segment.work.parts > 1)
    combine_segment<VDim, kPartsAtOnce>(arguments.job, segment,
                                        segment.part * kThreads + threadIdx.x,
                                        segment.work.parts * kThreads);
}

}  // namespace rapt::cuda::decode
