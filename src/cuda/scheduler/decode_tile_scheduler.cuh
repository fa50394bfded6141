// Decode's tile scheduler. It hands a CTA its work ranges, in shared memory, by one of three rules:
// fixed split-KV where the lengths suit it, else stream-K, or per-sequence splits.
//
// The CTA first counts the whole batch's work, with a run of sequences to each thread. After that
// it looks at a window of sequences, one to each thread, and the thread that has the next work
// range writes it. So sequences with no work are passed over a whole window at a time.
//
// Finding the first range is much of a short call. So with simple lengths that fit one window it
// speculates: it reads them while the kernel before still runs, reads them again once that has
// ended, and starts over if one has changed.
#pragma once

#include "cuda/scheduler/decode_reader.cuh"

namespace rapt::cuda {

// The whole CTA calls each function.
template <int Threads, int Keys>
class DecodeTileScheduler {
  using Run = RunOfSequences<Threads, Keys>;
  using Rule = FixedSplit::Rule;

 public:
  RAPT_DEVICE explicit DecodeTileScheduler(const DecodeJob& decode)
      : speculating_(decode.simple_lengths && decode.job.problem.batch <= Threads &&
                     !decode.takes_whole_tiles) {
    place_.simple = decode.simple_lengths;
    if (!speculating_) [[unlikely]]
      wait_for_earlier_kernels(decode);
    if (decode.fixed_split.is_chosen) take_chosen_split(decode);
  }

  // Puts the next work range in range(). Returns whether there was one.
  RAPT_DEVICE bool advance(const DecodeJob& decode) {
    const core::Problem& problem = decode.job.problem;
    if (const First first = first_; first != First::unknown) {
      first_ = First::unknown;
      return first == First::taken;
    }
    if (place_.further.count > 0) {
      take_further_split(decode);
      return true;
    }
    for (;;) {
      // Read the lengths, and place each thread's sequences in the line.
      const bool in_window = started_ || problem.batch <= Threads;
      int32_t first = place_.sequence + hint::no_hoist_thread();
      Run run;
      core::TokensBefore before;
      if (place_.simple && in_window) [[likely]] {
        lengths_ = read_own_lengths(problem, first);
        run.add_simple(decode, first, lengths_, first < problem.batch);
      } else {
        const core::Range mine =
            in_window ? own_sequence(problem.batch) : sequences_of_thread<Threads>(problem.batch);
        first = mine.begin;
        if (place_.simple)
          run.read_simple(decode, mine);
        else
          before = run.read_any(decode, mine, place_.before);
      }
      uint32_t total = 0;
      uint32_t longest = run.longest;
      const uint32_t begin = place_.begin + scan(run.count, total, longest);

      // The first time, choose the rule.
      if (!started_) {
        if (longest == Run::kInvalid) [[unlikely]] {
          give_up_simple_lengths(decode);
          continue;
        }
        started_ = true;
        if (const Rule rule = fixed_rule(decode, longest, total); rule != Rule::none)
          return take_fixed_split(decode, rule, run, begin, total);
        find_stretch(decode, total);
        if (place_.next >= place_.end) return false;
      }

      // One thread takes the range, or else moves the window on to its own sequence.
      const bool reached = place_.next - place_.begin < total;
      bool found = false;
      if (reached ? place_.next - begin < run.count : threadIdx.x == Threads - 1) {
        Place moved = place_;
        moved.sequence = first, moved.before = before, moved.begin = begin;
        if (reached && in_window)
          found = decode.weighs_tiles ? take<kTileCost>(decode, run, moved)
                                      : take<0>(decode, run, moved);
        saved() = moved;
      }
      if (__syncthreads_or(found)) return true;
      // The speculation ends here, since the next window has other lengths.
      if (mispredicted(reread_lengths(decode))) continue;
      place_ = saved();
      if (place_.next >= place_.end) return false;
    }
  }

  // The splits of the range's output tile that the CTA takes next.
  static RAPT_DEVICE const FurtherSplits& further() { return saved().further; }

  static RAPT_DEVICE void take_further_split(const DecodeJob& decode) {
    __syncthreads();
    if (threadIdx.x == 0) saved().further.take(decode.job.tiling, range());
    __syncthreads();
  }

  // How many CTAs count themselves off on the counter of the range's output tile.
  static RAPT_DEVICE uint32_t ctas_in_tile(const DecodeJob& decode) {
    return decode.splits_by_sequence() ? saved().further.groups : range().work.splits;
  }

  static RAPT_DEVICE WorkRange& range() { return in_shared_memory<WorkRange>(); }

  // After a range. Returns whether another follows. Setting every member anew means that none is
  // live during the main loop.
  RAPT_DEVICE bool end_range() {
    place_ = saved();
    lengths_ = {};
    first_ = First::unknown;
    speculating_ = false;
    started_ = true;
    return place_.next < place_.end || place_.further.count > 0;
  }

  // Whether OwnedRows is set. Valid after the last range.
  RAPT_DEVICE bool has_simple_lengths() const { return place_.simple; }

  // Waits for the earlier kernels, and reads the lengths again. Other loads may be issued before
  // mispredicted() is given the result.
  RAPT_DEVICE SimpleLengths reread_lengths(const DecodeJob& decode) const {
    if (!speculating_) return {};
    wait_for_earlier_kernels(decode);
    return read_own_lengths(decode.job.problem, threadIdx.x);
  }

  // Ends the speculation. If it was wrong, the next advance() starts over.
  RAPT_DEVICE bool mispredicted(const SimpleLengths& reread) {
    if (!speculating_) return false;
    speculating_ = false;
    if (!__syncthreads_or(reread.differ_from(lengths_))) [[likely]]
      return false;
    started_ = false;
    place_ = {};
    place_.simple = true;
    return true;
  }

 private:
  // What the constructor has found out about the first range.
  enum class First : uint8_t { unknown, none, taken };

  // Where the CTA is in the line.
  struct alignas(16) Place {
    core::TokensBefore before;  // these three are of the window's first sequence
    int32_t sequence = 0;
    uint32_t begin = 0;
    uint32_t next = 0;
    uint32_t end = 0;
    uint32_t blocks_per_group = 0;
    bool simple = false;
    FurtherSplits further;
  };

  static RAPT_DEVICE Place& saved() { return in_shared_memory<Place>(); }

  RAPT_DEVICE core::Range own_sequence(uint32_t batch) const {
    const uint32_t index = place_.sequence + threadIdx.x;
    return {static_cast<int32_t>(min(index, batch)), static_cast<int32_t>(min(index + 1, batch))};
  }

  static RAPT_DEVICE SimpleLengths read_own_lengths(const core::Problem& problem, int index) {
    return read_simple_lengths<volatile uint32_t>(problem, min(index, problem.batch - 1));
  }

  // The sum of `count` over all earlier threads. The scan's barrier also serves the maximum.
  static RAPT_DEVICE uint32_t scan(uint32_t count, uint32_t& total, uint32_t& longest) {
    static_assert(Threads == 4 * 32, "a uint4 holds a value from each warp");
    __shared__ uint4 of_warps;
    (&of_warps.x)[threadIdx.x / 32] = __reduce_max_sync(kWholeWarp, longest);
    const uint32_t earlier = scan_cta<Threads>(count, total);
    longest = max(max(of_warps.x, of_warps.y), max(of_warps.z, of_warps.w));
    return earlier;
  }

  RAPT_DEVICE void give_up_simple_lengths(const DecodeJob& decode) {
    if (speculating_) wait_for_earlier_kernels(decode);
    place_.simple = speculating_ = false;
    __syncthreads();
  }

  // Where the host has chosen fixed split-KV, there is nothing to count. Every sequence has the
  // same lengths, unless the tiles are taken whole.
  RAPT_DEVICE void take_chosen_split(const DecodeJob& decode) {
    const core::Problem& problem = decode.job.problem;
    const FixedSplit& fixed = decode.fixed_split;
    const FixedSplitPlace place = fixed.equal_place(decode.groups.group_of(blockIdx.x));
    lengths_ = read_own_lengths(problem, place.sequence);
    bool suits = true;
    if (decode.takes_whole_tiles) {
#pragma unroll 1
      for (int32_t index = threadIdx.x; index < problem.batch; index += Threads)
        suits &= is_one_tile(decode, index, read_simple_lengths<uint32_t>(problem, index));
    } else {
      suits = is_one_tile(decode, threadIdx.x, lengths_);
    }
    WorkRange taken;
    const bool found =
        fixed.find_range(problem, tiling_with<Keys>(decode.job), decode.groups, blockIdx.x, place,
                         lengths_.as_sequence(problem, place.sequence), taken);
    if (threadIdx.x == 0) range() = taken, saved() = place_;
    // The threads vote, since a length may have been written between their reads.
    started_ = __syncthreads_and(suits);
    if (started_) first_ = __syncthreads_or(found && threadIdx.x == 0) ? First::taken : First::none;
  }

  static RAPT_DEVICE bool is_one_tile(const DecodeJob& decode, int32_t index,
                                      const SimpleLengths& lengths) {
    const core::Problem& problem = decode.job.problem;
    note_owned_rows(problem, index, lengths);
    return lengths.are_valid(problem) &&
           lengths.as_sequence(problem, index).rows <= decode.job.tiling.tokens;
  }

  static RAPT_DEVICE Rule fixed_rule(const DecodeJob& decode, uint32_t longest, uint32_t total) {
    const FixedSplit& fixed = decode.fixed_split;
    if (fixed.groups_per_tile == 0 || longest == Run::kSeveralTiles || decode.takes_whole_tiles)
      return Rule::none;
    return fixed.is_chosen ? Rule::equal : fixed.rule_for(decode.groups, longest, total);
  }

  RAPT_DEVICE bool take_fixed_split(const DecodeJob& decode, Rule rule, const Run& run,
                                    uint32_t begin, uint32_t total) {
    const FixedSplit& fixed = decode.fixed_split;
    const core::Problem& problem = decode.job.problem;
    const uint32_t group = decode.groups.group_of(blockIdx.x);
    const FixedSplitPlace place =
        rule == Rule::equal
            ? fixed.equal_place(group)
            : fixed.proportional_place(group, threadIdx.x, begin, begin + run.count, total);
    bool found = false;
    if (threadIdx.x == place.sequence && threadIdx.x < problem.batch &&
        place.split < place.groups) {
      found = fixed.find_range(problem, tiling_with<Keys>(decode.job), decode.groups, blockIdx.x,
                               place, run.last, range());
      saved() = place_;
    }
    return __syncthreads_or(found);
  }

  RAPT_DEVICE void find_stretch(const DecodeJob& decode, uint32_t total) {
    const auto start = [&](auto cursor) {
      cursor.start(total, decode.groups, blockIdx.x);
      place_.next = cursor.block, place_.end = cursor.end;
      place_.blocks_per_group = cursor.blocks_per_group;
    };
    decode.weighs_tiles ? start(StreamKCursor<kTileCost>{}) : start(StreamKCursor<>{});
  }

  template <uint32_t TileCost>
  static RAPT_DEVICE bool take(const DecodeJob& decode, const Run& run, Place& place) {
    const core::Problem& problem = decode.job.problem;
    const core::Tiling tiling = tiling_with<Keys>(decode.job);
    StreamKCursor<TileCost> cursor{
        run.last, {}, run.of_last, place.begin, place.blocks_per_group, place.next, place.end};
    WorkRange taken;
    taken.work.sequence = run.last;
    const bool found = [&] {
      if constexpr (TileCost == 0) {
        if (decode.splits_by_sequence())
          return decode.sequence_splits.take(problem, tiling, decode.groups, blockIdx.x, cursor,
                                             taken, place.further);
      }
      return cursor.take(problem, tiling, decode.groups, blockIdx.x, taken);
    }();
    range() = taken;
    place.next = cursor.block;
    return found;
  }

  // Only then may the workspace be written, so the worker's fix-up entries are emptied here.
  static RAPT_DEVICE void wait_for_earlier_kernels(const DecodeJob& decode) {
    ptx::pdl_wait();
    ptx::pdl_trigger();
    if (decode.lists_fixups() && threadIdx.x < 2) decode.fixup_entry(threadIdx.x).work.splits = 1;
  }

  Place place_;
  SimpleLengths lengths_;
  First first_ = First::unknown;
  bool speculating_;
  bool started_ = false;
};

}  // namespace rapt::cuda
