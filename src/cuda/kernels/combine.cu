// Finishes the rows that a schedule split.
#include "cuda/host/prepared_job.hpp"
#include "cuda/tile/combine.cuh"

namespace rapt::cuda {
namespace {

constexpr int kThreads = 256;

struct Arguments {
  Job job;
  int32_t way_bits;
};

template <class Real>
__global__ __launch_bounds__(kThreads) void combine(const __grid_constant__ Arguments arguments) {
  const auto& [job, way_bits] = arguments;
  ptx::await_earlier_kernels(arguments);
  const int fours = fours_in_row(job);
  const int64_t total = job.schedule.total(&core::Counts::split_rows) * fours;
  const uint32_t stride = gridDim.x * kThreads >> way_bits;
  for (int64_t index = (blockIdx.x * kThreads + threadIdx.x) >> way_bits; index < total;
       index += stride) {
    const int64_t row = index / fours;
    const core::Run& run = job.schedule.run_of(&core::Counts::split_rows, row);
    const core::SplitRow split = core::find_split_row(job.tiling, run, row);
    combine_four<Real>(job, split.sequence, split.head, split.query,
                       {split.first_partial, split.part_stride, split.parts},
                       static_cast<int>(index - row * fours), 1 << way_bits);
  }
}

}  // namespace

void launch_combine(const Job& job, int64_t most_rows, int likely_parts,
                    const core::Launch& launch) {
  Arguments arguments{job, 0};
  while (arguments.way_bits < kMostWayBits && kPartsAtOnce << arguments.way_bits < likely_parts)
    ++arguments.way_bits;
  const int64_t threads = most_rows * fours_in_row(job) << arguments.way_bits;
  const Grid grid{core::lesser<int64_t>(core::ceil_div<int64_t>(threads, kThreads),
                                        4 * launch.device.multiprocessors),
                  kThreads};
  if (job.problem.q.element == core::Element::f64)
    launch_kernel<combine<double>>(grid, arguments, launch);
  else
    launch_kernel<combine<float>>(grid, arguments, launch);
}

}  // namespace rapt::cuda
