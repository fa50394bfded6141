// The combine kernel, which finishes the rows that the planned schedule split.
#include <bit>

#include "cuda/collective/combine.cuh"
#include "cuda/runtime/prepared_job.hpp"
#include "cuda/scheduler/static_scheduler.cuh"

namespace rapt::cuda {
namespace {

constexpr int kThreads = 128;
constexpr int kWideVecs = 4;
constexpr int64_t kUnknown = INT64_MAX;

// The whole grid must be resident, or its last CTAs would start when the others have ended.
template <class Real>
constexpr int kResidentCtas = sizeof(Real) == 4 ? 4 : 3;

struct Arguments {
  Job job;
  int32_t way_bits;
  int32_t row_bits;  // a row has 2^this groups of `ways` threads, some of which may be idle
  bool rehearses;
  core::Run dummy{.sequence = {.queries = 1, .keys = {}}, .before = {}, .splits = 2};
};

RAPT_DEVICE int64_t split_rows_when_planned(const Job& job) {
  wait_for_plan(job);
  // Each step of the search for a row's run would otherwise wait for the L2.
  if (job.schedule.runs != nullptr && threadIdx.x < job.schedule.run_count)
    hint::keep_load(static_cast<uint32_t>(job.schedule.runs[threadIdx.x].before.split_rows));
  return job.schedule.total(&core::Counts::split_rows);
}

// Finding a row costs more than merging a few splits, so with few splits a thread takes several
// vectors. With many, several threads divide the splits of one vector.
template <class Real, int Vecs>
__global__ __launch_bounds__(kThreads, kResidentCtas<Real>) void combine(
    const __grid_constant__ Arguments arguments) {
  const Job& job = arguments.job;
  const int way_bits = Vecs == 1 ? arguments.way_bits : 0;
  // Behind a step's decodes, a decode that started early would find the multiprocessors' memory
  // still divided as for the prefill, with too small an L1.
  if (job.problem.served.least == 0) ptx::pdl_trigger();
  ptx::fetch_argument(arguments);
  const uint32_t stride = gridDim.x * kThreads >> way_bits;
  int64_t index = (blockIdx.x * kThreads + threadIdx.x) >> way_bits;
  int64_t total =
      arguments.rehearses ? kUnknown : split_rows_when_planned(job) << arguments.row_bits;
  while (index < total) {
    // While the attention ends, a column past a row with no splits brings this code into the cache.
    const bool rehearses = total == kUnknown;
    const int64_t row = index >> arguments.row_bits;
    const int group = static_cast<int>(index) & ((1 << arguments.row_bits) - 1);
    const int vec = group / kVecStride * kVecStride * Vecs + group % kVecStride;
    if (rehearses || vec < vecs_in_row(job)) {
      const core::Run& run =
          rehearses ? arguments.dummy : job.schedule.run_of(&core::Counts::split_rows, row);
      const int64_t own = rehearses ? 0 : row;
      const core::SplitRow split = own <= INT32_MAX && run.split_stride(job.tiling) <= INT32_MAX
                                       ? core::find_split_row<uint32_t>(job.tiling, run, own)
                                       : core::find_split_row(job.tiling, run, own);
      if (!rehearses) ptx::pdl_wait();
      combine_vecs<Real, Vecs == 1 ? kSplitsAtOnce : 4, Vecs, true, sizeof(Real) == 4>(
          job, split.sequence, split.head, split.query,
          {split.first_partial, split.split_stride, rehearses ? 0 : split.splits},
          rehearses ? vecs_in_row(job) : vec, 1 << way_bits);
    }
    if (rehearses) {
      total = split_rows_when_planned(job) << arguments.row_bits;
    } else {
      index += stride;
    }
  }
  ptx::pdl_wait();  // the next kernel waits for this one alone
}

template <class Real, int Vecs>
void launch_for(const Job& job, int64_t most_rows, int way_bits, const core::Launch& launch) {
  const unsigned groups = core::ceil_div(vecs_in_row(job), kVecStride * Vecs) * kVecStride;
  const auto row_bits = static_cast<int32_t>(std::bit_width(groups - 1));
  const int64_t resident = kResidentCtas<Real> * launch.device.multiprocessors;
  const int64_t ctas = core::ceil_div<int64_t>(most_rows << row_bits << way_bits, kThreads);
  // Only a small grid behind uneven work starts early enough to gain by a rehearsal. One would also
  // leave sinks and slopes in the L1 before the earlier kernels have ended.
  const bool rehearses = 2 * ctas <= resident && job.schedule.runs != nullptr &&
                         job.problem.served.least == 0 && job.normalize_only;
  launch_kernel<combine<Real, Vecs>>({core::lesser(ctas, resident), kThreads},
                                     Arguments{job, way_bits, row_bits, rehearses}, launch);
}

}  // namespace

void launch_combine(const Job& job, int64_t most_rows, int likely_splits,
                    const core::Launch& launch) {
  int way_bits = 0;
  while (way_bits < most_way_bits(job) && kSplitsAtOnce << way_bits < likely_splits) ++way_bits;
  if (job.problem.q.element == core::Element::f64)
    launch_for<double, 1>(job, most_rows, way_bits, launch);
  else if (way_bits == 0)
    launch_for<float, kWideVecs>(job, most_rows, 0, launch);
  else
    launch_for<float, 1>(job, most_rows, way_bits, launch);
}

}  // namespace rapt::cuda
