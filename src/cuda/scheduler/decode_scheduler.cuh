// How a decode block finds its work.
#pragma once

#include "cuda/collective/unowned_rows.cuh"
#include "cuda/job.hpp"
#include "cuda/scheduler/fixed_split.hpp"

namespace rapt::cuda::decode {

inline constexpr int kWarps = 4;
inline constexpr int kThreads = 32 * kWarps;
inline constexpr int kMostRows = 16 * kWarps;

struct Arguments {
  Job job;
  core::CtaGroups teams;   // a count of 0 follows job.schedule in place of equal shares
  core::FixedSplit seats;  // of a usual decode; they replace the shares if its lengths suit them
  // If set, each worker leaves its two cut segments here for combine_cuts. Otherwise the block that
  // finishes a slice of a lane last combines it.
  core::WorkRange* cuts = nullptr;
  // 2^this warps lie side by side along the rows; the rest share out the keys.
  int32_t row_warp_bits = 0;
  bool usual = false;

  RAPT_DEVICE int first_row() const { return (warp_id() & ((1 << row_warp_bits) - 1)) * 16; }
  RAPT_DEVICE bool lists_cuts() const { return cuts != nullptr && teams.rank_of(blockIdx.x) == 0; }
  RAPT_DEVICE core::WorkRange& cut(int which) const {
    return cuts[2 * teams.worker_of(blockIdx.x) + which];
  }
};

// A usual decode has a thread for each sequence, and nothing but its key count tells one from
// another.
inline constexpr core::FastPath kKeyLengthsOnly{
    "key lengths only",
    core::kHalfTypes | core::k8BitFormats |
        core::Features{core::Feature::paged_keys, core::Feature::kv_lens,
                       core::Feature::right_bound, core::Feature::odd_scale, core::Feature::softcap,
                       core::Feature::alibi, core::Feature::sinks, core::Feature::lse}};

inline bool is_usual(const core::Problem& problem) {
  return kKeyLengthsOnly.serves(problem) && problem.batch <= kThreads &&
         problem.queries.capacity <= UINT16_MAX;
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

// The key count of this thread's sequence in a usual problem, or -1 for a bad one. It is read past
// the L1, which could keep a value from before the earlier kernels ended.
RAPT_DEVICE int32_t read_own_keys(const core::Problem& problem) {
  const core::Integers& lens = problem.keys.lens;
  int64_t keys = problem.keys.capacity;
  if (lens && threadIdx.x < problem.batch)
    keys = lens.wide ? static_cast<const volatile int64_t*>(lens.data)[threadIdx.x * lens.stride]
                     : static_cast<const volatile int32_t*>(lens.data)[threadIdx.x * lens.stride];
  const int64_t most = core::lesser<int64_t>(problem.keys.capacity, core::kMaxTokens);
  return core::lies_in(keys, 0, most) ? static_cast<int32_t>(keys) : -1;
}

// Hands a block its segments, in shared memory. One thread, the guide, holds the block's place.
template <int Keys>
class Route {
 public:
  // Finding the first segment is much of a short call. A usual decode guesses it while the kernel
  // before still runs, and finds it again only if that kernel then changes a length.
  RAPT_DEVICE explicit Route(const Arguments& arguments) : guessing_(arguments.usual) {
    if (guessing_) return;
    begin_writing(arguments);
    if (arguments.job.problem.fills_unowned_rows() && arguments.teams.count > 0)
      fill_unowned_rows<kThreads>(arguments.job.problem, blockIdx.x, gridDim.x);
  }

  RAPT_DEVICE bool advance(const Arguments& arguments) {
    if (!started_) {
      own_keys_ = arguments.usual ? read_own_keys(arguments.job.problem) : 0;
      started_ = true;
      const bool seated = arguments.seats.each > 0 && suits_seats(arguments, own_keys_);
      if (threadIdx.x == 0) ends() = seated;
      if (seated) return take_seat(arguments, own_keys_);
      guide_ = arguments.teams.count > 0 ? find_share(arguments, own_keys_) : start_schedule();
    }
    return next_segment(arguments);
  }

  // Whether the segment is known to be the block's last.
  static RAPT_DEVICE bool& ends() { return in_shared_memory<bool>(); }

  // After a segment. Setting everything anew spares the body the registers to keep it in.
  RAPT_DEVICE void go_on() {
    __syncthreads();
    own_keys_ = 0;
    guessing_ = false;
    started_ = true;
    guide_ = threadIdx.x == 0;
  }

  RAPT_DEVICE bool guessing() const { return guessing_; }

  // Waits for the earlier kernels. Loads may start before guessed_wrong() is given the result.
  RAPT_DEVICE int32_t begin_check(const Arguments& arguments) const {
    if (!guessing_) return 0;
    begin_writing(arguments);
    return read_own_keys(arguments.job.problem);
  }

  RAPT_DEVICE bool guessed_wrong(int32_t check) {
    if (!guessing_) return false;
    guessing_ = false;
    started_ = !__syncthreads_or(check != own_keys_);
    return !started_;
  }

  static RAPT_DEVICE core::WorkRange& segment() { return in_shared_memory<core::WorkRange>(); }

 private:
  static RAPT_DEVICE core::StreamKCursor& cursor() {
    return in_shared_memory<core::StreamKCursor>();
  }
  static RAPT_DEVICE int64_t& item() { return in_shared_memory<int64_t>(); }

  static RAPT_DEVICE void begin_writing(const Arguments& arguments) {
    ptx::pdl_wait();
    if (arguments.lists_cuts() && threadIdx.x < 2) arguments.cut(threadIdx.x).work.splits = 1;
  }

  // The host has already decided where the lengths are equal.
  static RAPT_DEVICE bool suits_seats(const Arguments& arguments, int32_t own_keys) {
    const core::Problem& problem = arguments.job.problem;
    if (!problem.keys.lens || problem.batch == 1) return true;
    __shared__ uint4 longest, sums;
    const uint32_t cells = threadIdx.x < problem.batch ? (uint32_t(own_keys) + Keys - 1) / Keys : 0;
    (&longest.x)[threadIdx.x / 32] = __reduce_max_sync(kWholeWarp, cells);
    (&sums.x)[threadIdx.x / 32] = __reduce_add_sync(kWholeWarp, cells);
    __syncthreads();
    return arguments.seats.suit(arguments.teams,
                                max(max(longest.x, longest.y), max(longest.z, longest.w)),
                                sums.x + sums.y + sums.z + sums.w);
  }

  static RAPT_DEVICE bool take_seat(const Arguments& arguments, int32_t own_keys) {
    const core::Seat seat(arguments.seats, arguments.teams, blockIdx.x);
    bool works = false;
    if (threadIdx.x == seat.sequence()) {
      const core::Problem& problem = arguments.job.problem;
      works = seat.find_segment(
          problem, tiling_with<Keys>(arguments.job), arguments.seats, arguments.teams,
          core::find_sequence(as_usual(problem, own_keys), seat.sequence(), {}), segment());
    }
    return __syncthreads_or(works);
  }

  static RAPT_DEVICE bool start_schedule() {
    if (threadIdx.x == 0) item() = blockIdx.x;
    return threadIdx.x == 0;
  }

  RAPT_DEVICE bool next_segment(const Arguments& arguments) const {
    const Job& job = arguments.job;
    bool more = false;
    if (guide_ && arguments.teams.count > 0) {
      core::StreamKCursor place = cursor();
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
    core::StreamKCursor place;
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
        before = core::step_past(as_read, index, before);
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

  int32_t own_keys_ = 0;
  bool guessing_;
  bool started_ = false;
  bool guide_ = false;
};

}  // namespace rapt::cuda::decode
