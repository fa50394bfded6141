// How a decode block finds its work, and how cut lanes are put together again.
#pragma once

#include "core/shares.hpp"
#include "cuda/tile/batch_scan.cuh"
#include "cuda/tile/combine.cuh"
#include "cuda/tile/shared_tile.cuh"

namespace rapt::cuda::decode {

inline constexpr int kWarps = 4;
inline constexpr int kThreads = 32 * kWarps;

struct Arguments {
  Job job;
  core::Teams teams;  // a count of 0 follows job.schedule in place of equal shares
  // If set, each block leaves its two cut segments here for combine_cuts. Otherwise the block that
  // finishes a lane last combines it.
  core::Segment* cuts = nullptr;
  // 2^this warps lie side by side along the rows; the rest share out the keys.
  int32_t row_warp_bits = 0;
  bool usual = false;
};

// A usual decode has a thread for each sequence, and nothing but its key count tells one from
// another.
inline bool is_usual(const core::Problem& problem) {
  return problem.batch <= kThreads && problem.num_splits == 0 &&
         problem.queries.storage == core::Storage::dense && !problem.queries.lens &&
         problem.queries.capacity <= UINT16_MAX && problem.keys.storage != core::Storage::packed &&
         !problem.kv_starts && problem.bottom_right && problem.left == core::kOpenWindow &&
         !problem.mask;
}

// A usual problem as one sequence has it. The constants spare find_sequence most of its
// instructions.
RAPT_DEVICE core::Problem as_usual(core::Problem problem, int32_t keys) {
  problem.queries = {core::Storage::dense, static_cast<uint16_t>(problem.queries.capacity), {}, {}};
  problem.keys = {core::Storage::dense, keys, {}, {}};
  problem.kv_starts = problem.q_offsets = {};
  problem.left = core::kOpenWindow;
  problem.bottom_right = true;
  problem.mask.queries = problem.mask.keys = core::kMaxTokens;
  return problem;
}

// The key count of this thread's sequence in a usual problem. It is read past the L1, which could
// keep a value from before the earlier kernels ended.
RAPT_DEVICE int32_t read_own_keys(const core::Problem& problem) {
  const core::Integers& lens = problem.keys.lens;
  int64_t keys = problem.keys.capacity;
  if (lens && threadIdx.x < problem.batch)
    keys = lens.wide ? static_cast<const volatile int64_t*>(lens.data)[threadIdx.x * lens.stride]
                     : static_cast<const volatile int32_t*>(lens.data)[threadIdx.x * lens.stride];
  return core::clamp<int64_t>(keys, 0,
                              core::lesser<int64_t>(problem.keys.capacity, core::kMaxTokens));
}

// Starts the last keys of a dense work on their way to the L2, which is safe at any time.
RAPT_DEVICE void prefetch_keys(const core::Problem& problem, const core::Work& work,
                               int tile_keys) {
  const int64_t end =
      core::lesser<int64_t>(int64_t{work.key_tiles.end} * tile_keys, work.sequence.keys.end);
  const int64_t key = end - 1 - threadIdx.x;
  if (problem.keys.storage != core::Storage::dense || key < work.key_tiles.begin * tile_keys)
    return;
  const auto prefetch = [&](const core::View& view, int dim) {
    const int bytes = core::bytes_of(view.element) == 1 ? 1 : 2;
    const char* row =
        row_address<1>(view, bytes * view.offset(work.sequence.index, work.kv_head, key));
#pragma unroll
    for (int byte = 0; byte < 512; byte += 128)
      if (byte < bytes * dim) ptx::prefetch_to_l2(row + byte);
  };
  prefetch(problem.k, problem.qk_dim);
  prefetch(problem.v, problem.v_dim);
}

// Hands a block its segments, in shared memory. One thread, the guide, holds the block's place.
template <int Keys>
class Route {
 public:
  // Finding the first segment is much of a short call. A usual decode does it while the
  // kernel before still runs, and again only if that kernel then changes a length.
  RAPT_DEVICE bool advance(const Arguments& arguments) {
    const core::Problem& problem = arguments.job.problem;
    for (bool guessing = !started_ && arguments.usual;; guessing = false) {
      int32_t own_keys = 0;
      if (!started_) {
        if (!guessing) begin_writing(arguments);
        if (arguments.usual) own_keys = read_own_keys(problem);
        guide_ = arguments.teams.count > 0 ? find_share(arguments, own_keys) : start_schedule();
      }
      const bool more = next_segment(arguments);
      if (guessing) {
        if (more) prefetch_keys(problem, segment().work, Keys);
        begin_writing(arguments);
        if (__syncthreads_or(read_own_keys(problem) != own_keys)) continue;
      }
      started_ = true;
      return more;
    }
  }

  static RAPT_DEVICE core::Segment& segment() { return in_shared_memory<core::Segment>(); }

 private:
  static RAPT_DEVICE core::ShareCursor& cursor() { return in_shared_memory<core::ShareCursor>(); }
  static RAPT_DEVICE int64_t& item() { return in_shared_memory<int64_t>(); }

  static RAPT_DEVICE void begin_writing(const Arguments& arguments) {
    ptx::await_earlier_writes();
    if (arguments.cuts != nullptr && threadIdx.x < 2)
      arguments.cuts[2 * blockIdx.x + threadIdx.x].work.parts = 1;
  }

  static RAPT_DEVICE bool start_schedule() {
    if (threadIdx.x == 0) item() = blockIdx.x;
    return threadIdx.x == 0;
  }

  RAPT_DEVICE bool next_segment(const Arguments& arguments) const {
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

  // Every block counts the batch's cells for itself, a run of sequences to each thread. Returns
  // true in the one thread, if any, whose run holds the start of this block's share.
  static RAPT_DEVICE bool find_share(const Arguments& arguments, int32_t own_keys) {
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
    arguments.usual ? count(as_usual(problem, own_keys)) : count(problem);
    uint32_t total = cells;
    if (problem.batch > 1) place.sequence_cell = scan_block<kThreads>(cells, total);
    place.take_share(total, arguments.teams, blockIdx.x);
    const bool holds = place.cell - place.sequence_cell < cells;
    if (holds) cursor() = place;
    return holds;
  }

  bool started_ = false;
  bool guide_ = false;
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
      combine_fours<float, AtOnce>(job, work.sequence, row.head, row.query,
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
