// The key-norm pass, which finds the largest norms of the rows of an e4m3 K. See fp8_guard.cuh.
#include "cuda/collective/row_norm.cuh"
#include "cuda/ptx/grid.cuh"
#include "cuda/runtime/launch.hpp"
#include "cuda/sm90/prefill/arguments.hpp"

namespace rapt::cuda::sm90 {
namespace {

constexpr int kThreads = 256;

struct PassArguments {
  Job job;
  KeyNorms norms;
};

// A CTA takes one slice of one KV head, and a thread takes a key.
__global__ __launch_bounds__(kThreads) void find_key_norms(
    const __grid_constant__ PassArguments arguments) {
  __shared__ uint32_t of_warps[kThreads / 32];
  const auto& [job, norms] = arguments;
  const core::Problem& problem = job.problem;
  const core::Operand& k = problem.k;
  const int slice = blockIdx.x % norms.slices;
  const int head = blockIdx.x / norms.slices % problem.kv_heads;
  const int number = blockIdx.x / norms.slices / problem.kv_heads;
  ptx::pdl_trigger_and_wait(arguments);
  const core::Sequence sequence = job.schedule.runs != nullptr
                                      ? job.schedule.runs[number].sequence
                                      : core::find_sequence(problem, number, {});
  const core::Range keys = core::part_of(sequence.keys, slice, norms.slices);
  uint32_t longest = 0;
  for (uint32_t key = keys.begin + threadIdx.x; key < keys.end; key += kThreads) {
    const core::KeyPlace place = core::find_key(problem, sequence, key);
    const uint8_t* scales =
        k.scaling == core::Scaling::per_head
            ? nullptr
            : static_cast<const uint8_t*>(k.scales.data) + core::key_offset(k.scales, place, head);
    const char* row = static_cast<const char*>(k.data) + core::key_offset(k, place, head);
    longest = max(longest,
                  ordered_bits(squared_norm<4>(row, problem.qk_dim, scales, k.scales.dim_stride)));
  }
  longest = __reduce_max_sync(kWholeWarp, longest);
  if (lane_id() == 0) of_warps[threadIdx.x / 32] = longest;
  __syncthreads();
  if (threadIdx.x != 0) return;
  for (const uint32_t other : of_warps) longest = max(longest, other);
  norms.of(problem, sequence.index, head)[slice] = longest;
}

}  // namespace

int32_t key_norm_slices(const core::Problem& problem, const core::Device& device) {
  constexpr int64_t kCtasInMultiprocessor = 8;
  constexpr int64_t kMostSlices = 128;
  const int64_t wanted = core::ceil_div(kCtasInMultiprocessor * device.multiprocessors,
                                        int64_t{problem.batch} * problem.kv_heads);
  const int64_t useful = core::ceil_div<int64_t>(problem.keys.capacity, kThreads);
  return static_cast<int32_t>(core::clamp<int64_t>(core::lesser(wanted, useful), 1, kMostSlices));
}

void launch_key_norms(const Job& job, const KeyNorms& norms, const core::Launch& launch) {
  launch_kernel<find_key_norms>(
      {int64_t{job.problem.batch} * job.problem.kv_heads * norms.slices, kThreads},
      PassArguments{job, norms}, launch);
}

}  // namespace rapt::cuda::sm90
