// The planned schedule (core/schedule/schedule.hpp) as decode follows it under num_splits: CTA i
// takes work tiles i, i + gridDim.x and so on. Unlike for_each_work_tile, it hands them out on
// demand, and keeps its index out of the registers.
#pragma once

#include "cuda/scheduler/decode_job.cuh"

namespace rapt::cuda {

template <class Index>
class PlannedScheduler {
 public:
  // The whole CTA calls this. Returns true in one thread.
  static RAPT_DEVICE bool start() {
    if (threadIdx.x == 0) index() = blockIdx.x;
    return threadIdx.x == 0;
  }

  // One thread calls this. Puts the next work tile, if there is one, in the CTA's WorkRange.
  static RAPT_DEVICE bool next(const Job& job) {
    if (index() >= job.work_tiles()) return false;
    in_shared_memory<WorkRange>().work = job.work_tile(index());
    index() += gridDim.x;
    return true;
  }

 private:
  static RAPT_DEVICE Index& index() { return in_shared_memory<Index>(); }
};

}  // namespace rapt::cuda
