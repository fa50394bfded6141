// The dynamic persistent tile scheduler. One CTA on each multiprocessor lives for the whole call.
// Its first work tile of the planned schedule is its own number, and it draws each later one from
// an atomic counter.
#pragma once

#include "cuda/scheduler/counter.cuh"
#include "cuda/scheduler/static_scheduler.cuh"

namespace rapt::cuda {

// One whole warp uses it. It counts in 32 bits. With clusters, one CTA draws for each.
class DynamicPersistentScheduler {
 public:
  RAPT_DEVICE DynamicPersistentScheduler(const Job& job, int cluster_bits)
      : job_(job), cluster_bits_(cluster_bits) {
    wait_for_plan(job);
    total_ = warp_uniform(static_cast<uint32_t>(job.work_tiles()));
  }

  // For a CTA that plans for itself. Until it has, end() is kUnknown.
  static constexpr uint32_t kUnknown = UINT32_MAX;
  RAPT_DEVICE DynamicPersistentScheduler(const Job& job, bool plans_itself)
      : job_(job), cluster_bits_(0), total_(kUnknown) {
    if (plans_itself) return;
    wait_for_plan(job);
    set_end(static_cast<uint32_t>(job.work_tiles()));
  }
  RAPT_DEVICE void set_end(uint32_t work_tiles) { total_ = warp_uniform(work_tiles); }

  RAPT_DEVICE uint32_t first() const { return blockIdx.x >> cluster_bits_; }
  // An index from this one on means that no work is left.
  RAPT_DEVICE uint32_t end() const { return total_; }

  // Draws the index of the next work tile once wait_until_needed() has returned. Drawing early
  // would hand long tiles to CTAs that are still busy. `calls` counts the CTA's earlier calls.
  template <class Wait>
  RAPT_DEVICE uint32_t next(uint32_t calls, Wait wait_until_needed) const {
    const uint32_t workers = gridDim.x >> cluster_bits_;
    uint32_t index = total_;
    if (total_ <= workers) return index;
    const Counter drawn(job_.counters, 0, total_);
    if (calls == 0 && lane_id() == 0) drawn.join();
    __syncwarp();
    wait_until_needed();
    if (lane_id() == 0) index = workers + drawn.take();
    return warp_uniform(index);
  }

 private:
  const Job& job_;
  const int cluster_bits_;
  uint32_t total_;
};

}  // namespace rapt::cuda
