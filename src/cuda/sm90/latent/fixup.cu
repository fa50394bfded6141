// The latent kernel's stream-K fix-up. Its partials are too large for one CTA to merge, so some
// CTAs stand for each cluster, and those of an output tile's splits divide its rows among them.
#include "cuda/collective/combine.cuh"
#include "cuda/ptx/grid.cuh"
#include "cuda/sm90/latent/plan.cuh"

namespace rapt::cuda::sm90::latent {
namespace {

constexpr int kFixupThreads = 128;
constexpr int kCtaBits = 2;  // 2^this CTAs for each 64 rows of a cluster

struct FixupJob {
  Job job;
  const WorkRange* list;
  int32_t cta_bits;
};

// `thread` is one of the output tile's `threads`. A thread has several vectors of a row where there
// are few splits, and shares one with its neighbours where there are many.
template <int Vecs, int AtOnce>
RAPT_DEVICE void merge_rows(const Job& job, const WorkRange& range, uint32_t thread,
                            uint32_t threads) {
  const core::WorkTile& work = range.work;
  const uint32_t groups = core::ceil_div(vecs_in_row(job), kVecStride * Vecs) * kVecStride;
  const uint32_t tasks = live_queries(work).size() * job.tiling.heads * groups;
  int way_bits = 0;
  while (Vecs == 1 && way_bits < kMostWayBits && 4 << way_bits < work.splits &&
         2 * tasks << way_bits <= threads)
    ++way_bits;
#pragma unroll 1
  for (uint32_t task = thread >> way_bits; task < tasks; task += threads >> way_bits) {
    const int tile_row = task / groups;
    const int group = task % groups;
    const int vec = group / kVecStride * kVecStride * Vecs + group % kVecStride;
    const Row row = find_row(job, work, tile_row);
    if (vec < vecs_in_row(job))
      combine_vecs<float, AtOnce, Vecs, true>(
          job, work.sequence, row.head, row.query,
          {range.first_slot + tile_row, job.tiling.rows(), work.splits}, vec, 1 << way_bits);
  }
}

__global__ __launch_bounds__(kFixupThreads,
                             4) void latent_fixup(const __grid_constant__ FixupJob fixup) {
  auto& ranges = in_shared_memory<WorkRange[2]>();
  ptx::pdl_trigger_and_wait(fixup);
  const auto* words =
      reinterpret_cast<const uint32_t*>(fixup.list + 2 * (blockIdx.x >> fixup.cta_bits));
  if (threadIdx.x < kFixupWords)
    reinterpret_cast<uint32_t*>(ranges)[threadIdx.x] = words[threadIdx.x];
  __syncthreads();
  const uint32_t each = kFixupThreads << fixup.cta_bits;
#pragma unroll 1
  for (const WorkRange& range : ranges) {
    const int splits = range.work.splits;
    if (splits <= 1) continue;
    const uint32_t thread = range.split * each + (blockIdx.x * kFixupThreads + threadIdx.x) % each;
    splits <= 6 ? merge_rows<4, 3>(fixup.job, range, thread, splits * each)
                : merge_rows<1, 9>(fixup.job, range, thread, splits * each);
  }
}

}  // namespace

void launch_fixup(const Arguments& arguments, const core::Launch& launch) {
  const int cta_bits = kCtaBits + arguments.cluster_bits;
  launch_kernel<latent_fixup>({int64_t{arguments.groups.workers()} << cta_bits, kFixupThreads},
                              FixupJob{arguments.job, arguments.fixup_list, cta_bits}, launch);
}

}  // namespace rapt::cuda::sm90::latent
