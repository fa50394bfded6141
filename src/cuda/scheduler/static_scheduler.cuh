// The static tile scheduler: a CTA for each work tile of the planned schedule. The GPU starts CTAs
// in order, so the longest tiles go first.
#pragma once

#include "cuda/job.hpp"
#include "cuda/ptx/grid.cuh"

namespace rapt::cuda {

// A schedule that came from the host can be read while the kernel before still runs.
RAPT_DEVICE void wait_for_plan(const Job& job) {
  if (job.schedule.runs != nullptr) ptx::pdl_wait();
}

// The work tile stays in shared memory, where it takes no registers from the main loop.
template <class Body>
RAPT_DEVICE void for_each_work_tile(const Job& job, Body body) {
  auto& work = in_shared_memory<core::WorkTile>();
  ptx::pdl_trigger_and_wait(job);
  for (int64_t index = blockIdx.x; index < job.work_tiles(); index += gridDim.x) {
    if (threadIdx.x == 0) work = job.work_tile(index);
    __syncthreads();
    body(work);
    __syncthreads();
  }
}

// Job::work_tile for one lane of a producer warp, with `work` in shared memory. The sequence is
// copied first, which keeps it out of the few registers. The page flag loads under the divisions.
template <int Keys, bool MayList>
RAPT_DEVICE void get_work(const Job& job, uint32_t index, core::WorkTile& work,
                          const core::Run* known_run = nullptr) {
  const core::Run& run =
      known_run != nullptr ? *known_run : job.schedule.run_of(&core::Counts::work_tiles, index);
  work.sequence = run.sequence;
  const uint64_t bad_pages = job.schedule.bad_pages_of(run.sequence);
  hint::memory_fence();
  core::place_work<uint32_t>(job.problem, tiling_with<Keys, MayList>(job), run, index, work);
  if (bad_pages != 0) work.sequence.poison = NAN;
}

}  // namespace rapt::cuda
