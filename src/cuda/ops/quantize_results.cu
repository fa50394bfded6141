// The pass that rounds a kernel's results into an 8-bit output. A CTA takes runs of rows.
#include "cuda/collective/quantize.cuh"
#include "cuda/ops/quantize_results.hpp"
#include "cuda/ops/warp_lanes.cuh"
#include "cuda/runtime/launch.hpp"
#include "cuda/runtime/quantized_out.hpp"
#include "cuda/scheduler/batch_scan.cuh"

namespace rapt::cuda {
namespace {

constexpr int kThreads = 256;
constexpr int kCtasPerMultiprocessor = 3;
constexpr int kMostRowsInRun = 512;

struct Arguments {
  core::QuantizeResults step;
  int32_t rows_in_run;
  bool in_vectors;
};

// Eight threads call this.
RAPT_DEVICE void quantize_in_vectors(const core::QuantizeResults& step, core::RowPlace place) {
  constexpr int kVecs = 4;
  const int32_t dim = step.problem.v_dim;
  const auto* from = reinterpret_cast<const float4*>(static_cast<const float*>(step.results.data) +
                                                     place.in(step.results));
  for (int vec = threadIdx.x % kVecsInBlock; 4 * vec < dim; vec += kVecs * kVecsInBlock) {
    alignas(16) float values[4 * kVecs] = {};
#pragma unroll
    for (int n = 0; n < kVecs; ++n)
      if (4 * (vec + n * kVecsInBlock) < dim)
        reinterpret_cast<float4*>(values)[n] = from[vec + n * kVecsInBlock];
    store_e4m3_vecs<kVecs>(step.problem.out, dim, static_cast<int32_t>(place.outer),
                           static_cast<int32_t>(place.head), place.token, vec, values, 1, 1);
  }
}

// Finds the sequences of `count` packed tokens from `first`, or -1. The whole CTA calls this.
RAPT_DEVICE void find_owners(const core::Problem& problem, core::Range mine,
                             core::TokensBefore before, int64_t first, int count, int32_t* owners) {
  __syncthreads();
  for (int token = threadIdx.x; token < count; token += kThreads) owners[token] = -1;
  __syncthreads();
  for (int32_t index = mine.begin; index < mine.end; ++index) {
    const core::Span span =
        core::find_span(problem.queries, index, index + 1 == problem.batch, before.queries);
    const int64_t end = core::lesser(span.first_row + span.length, first + count);
    for (int64_t token = core::greater(span.first_row, first); token < end; ++token)
      owners[token - first] = index;
    before = core::step_past(problem, index, before);
  }
  __syncthreads();
}

__global__ void __launch_bounds__(kThreads, kCtasPerMultiprocessor)
    quantize_results_kernel(const __grid_constant__ Arguments arguments) {
  __shared__ int32_t owners[kMostRowsInRun];
  const core::QuantizeResults& step = arguments.step;
  const core::Problem& problem = step.problem;
  const bool packed = problem.queries.storage == core::Storage::packed;
  const uint32_t heads = problem.q_heads;
  const int row_threads = arguments.in_vectors ? kVecsInBlock : WarpLanes::kLanes;
  ptx::pdl_trigger_and_wait(arguments);
  const core::Range mine = sequences_of_thread<kThreads>(problem.batch);
  const core::TokensBefore before = tokens_before<kThreads>(problem, mine);

  for (int64_t first = int64_t{blockIdx.x} * arguments.rows_in_run; first < step.rows();
       first += int64_t{gridDim.x} * arguments.rows_in_run) {
    const auto count =
        static_cast<uint32_t>(core::lesser<int64_t>(step.rows() - first, arguments.rows_in_run));
    const int64_t first_query = first / heads;
    const auto first_head = static_cast<uint32_t>(first - first_query * heads);
    if (packed)
      find_owners(problem, mine, before, first_query, (first_head + count - 1) / heads + 1, owners);
    for (uint32_t row = threadIdx.x / row_threads; row < count; row += kThreads / row_threads) {
      const uint32_t query = (first_head + row) / heads;
      core::RowPlace place{0, first_head + row - query * heads, first_query + query};
      place.outer = packed ? owners[query] : place.token / problem.queries.capacity;
      if (!packed) place.token -= place.outer * problem.queries.capacity;
      if (!arguments.in_vectors)
        step.run<WarpLanes>(place.outer, place.head, place.token);
      else if (place.outer >= 0)
        quantize_in_vectors(step, place);
    }
  }
}

}  // namespace

void quantize_results(const core::QuantizeResults& step, const core::Launch& launch) {
  const DeviceGuard guard(launch.device.index);
  const bool in_vectors = can_write_out(step.problem, launch.device) &&
                          step.results.element == core::Element::f32 &&
                          has_aligned_rows(step.results, 16);
  const int64_t resident = int64_t{kCtasPerMultiprocessor} * launch.device.multiprocessors;
  const int64_t at_once = kThreads / (in_vectors ? kVecsInBlock : WarpLanes::kLanes);
  const int64_t rows_in_run = core::lesser<int64_t>(
      core::round_up(core::ceil_div(step.rows(), resident), at_once), kMostRowsInRun);
  launch_kernel<quantize_results_kernel>(
      {core::lesser(core::ceil_div(step.rows(), rows_in_run), resident), kThreads},
      Arguments{step, static_cast<int32_t>(rows_in_run), in_vectors}, launch);
}

}  // namespace rapt::cuda
