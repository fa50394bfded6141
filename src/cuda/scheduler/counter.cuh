// Counting between CTAs in workspace that may hold anything, with no launch to clear it.
//
// Each call draws a random 64-bit `zero`. A word is in use while it lies in [zero, zero + limit),
// so stale bytes pass for a count with probability limit / 2^64. The last taker spoils the word
// again, which lets a graph replay with the same `zero`.
#pragma once

#include "cuda/job.hpp"
#include "cuda/ptx/grid.cuh"

namespace rapt::cuda {

class Counter {
 public:
  // take() is called exactly `limit` times in all.
  RAPT_DEVICE Counter(const Counters& counters, int index, uint32_t limit)
      : word_(counters.words + index), zero_(counters.zero), limit_(limit) {}

  // Each thread calls this once before it takes. If the swap fails, another thread has done it.
  RAPT_DEVICE void join() const {
    const auto seen = *static_cast<volatile CounterWord*>(word_);
    if (seen - zero_ >= limit_) atomicCAS(word_, seen, zero_);
  }

  RAPT_DEVICE uint32_t take() const { return count_of(atomicAdd(word_, 1)); }

  // Also publishes what the CTA has written, and lets it see what earlier takers' CTAs wrote.
  RAPT_DEVICE uint32_t take_in_order() const { return count_of(ptx::increment_in_order(word_)); }

 private:
  RAPT_DEVICE uint32_t count_of(CounterWord seen) const {
    const auto count = static_cast<uint32_t>(seen - zero_);
    if (count == limit_ - 1) *static_cast<volatile CounterWord*>(word_) = ~zero_;
    return count;
  }

  CounterWord* word_;
  uint64_t zero_;
  uint32_t limit_;
};

}  // namespace rapt::cuda
