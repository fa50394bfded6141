// Decode's tile scheduler. It hands a CTA its work ranges, in shared memory, from one of three
// schedulers: fixed split-KV where the lengths suit it, else stream-K, or the planned schedule if
// the caller gave num_splits.
//
// Finding the first range is much of a short call. So under key_lengths_only it speculates: it
// reads the lengths while the kernel before still runs, reads them again once that has ended, and
// starts over if one has changed.
#pragma once

#include "cuda/scheduler/fixed_split_scheduler.cuh"
#include "cuda/scheduler/planned_scheduler.cuh"
#include "cuda/scheduler/stream_k_scheduler.cuh"

namespace rapt::cuda {

// The whole CTA calls each function.
template <int Threads, int Keys>
class DecodeTileScheduler {
  using Fixed = FixedSplitScheduler<Threads, Keys>;
  using Planned = PlannedScheduler<int64_t>;
  using StreamK = StreamKScheduler<Threads, Keys>;

 public:
  RAPT_DEVICE explicit DecodeTileScheduler(const DecodeJob& decode)
      : speculating_(decode.key_lengths_only) {
    if (!speculating_) [[unlikely]]
      wait_for_earlier_kernels(decode);
  }

  // Puts the next work range in range(). Returns whether there was one.
  RAPT_DEVICE bool advance(const DecodeJob& decode) {
    if (!started_) {
      own_keys_ = decode.key_lengths_only ? read_own_keys(decode) : 0;
      started_ = true;
      const bool fixed = decode.fixed_split.groups_per_tile > 0 && Fixed::suits(decode, own_keys_);
      if (threadIdx.x == 0) is_last_range() = fixed;
      if (fixed) return Fixed::find(decode, own_keys_);
      leads_ = decode.schedules_itself() ? StreamK::start(decode, own_keys_) : Planned::start();
    }
    bool more = false;
    if (leads_ && decode.schedules_itself())
      more = StreamK::next(decode);
    else if (leads_)
      more = Planned::next(decode.job);
    return __syncthreads_or(more);
  }

  static RAPT_DEVICE WorkRange& range() { return in_shared_memory<WorkRange>(); }

  // Whether it is known, without another advance(), that no range follows.
  static RAPT_DEVICE bool& is_last_range() { return in_shared_memory<bool>(); }

  // After a range. Setting every member anew means that none is live during the main loop.
  RAPT_DEVICE void end_range() {
    __syncthreads();
    own_keys_ = 0;
    speculating_ = false;
    started_ = true;
    leads_ = threadIdx.x == 0;
  }

  // While this is true, the kernel before may still be running.
  RAPT_DEVICE bool speculating() const { return speculating_; }

  // Waits for the earlier kernels, and reads the lengths again. Other loads may be issued before
  // mispredicted() is given the result.
  RAPT_DEVICE int32_t reread_length(const DecodeJob& decode) const {
    if (!speculating_) return 0;
    wait_for_earlier_kernels(decode);
    return read_own_keys(decode);
  }

  // Ends the speculation. If it was wrong, the next advance() starts over.
  RAPT_DEVICE bool mispredicted(int32_t reread) {
    if (!speculating_) return false;
    speculating_ = false;
    started_ = !__syncthreads_or(reread != own_keys_);
    return !started_;
  }

 private:
  static RAPT_DEVICE int32_t read_own_keys(const DecodeJob& decode) {
    return core::read_key_length(decode.job.problem, threadIdx.x);
  }

  // Only then may the workspace be written, so the worker's fix-up entries are emptied here.
  static RAPT_DEVICE void wait_for_earlier_kernels(const DecodeJob& decode) {
    ptx::pdl_wait();
    if (decode.shares_step()) ptx::pdl_trigger();
    if (decode.lists_fixups() && threadIdx.x < 2) decode.fixup_entry(threadIdx.x).work.splits = 1;
  }

  int32_t own_keys_ = 0;
  bool speculating_;
  bool started_ = false;
  bool leads_ = false;  // whether this thread is the one that finds the next range
};

}  // namespace rapt::cuda
