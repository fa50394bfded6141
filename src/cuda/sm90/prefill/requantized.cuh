// MXFP8 on the FP8 matmul. Repacking has brought k and v to one scale for each head, and here each
// row of Q is brought to its largest. A head for which either is too coarse is *marked*, by an
// infinite scale of k. The FP8 launch skips those, and a second launch dequantises only them.
#pragma once

#include "cuda/collective/requantize.cuh"
#include "cuda/sm90/prefill/shared_storage.cuh"

namespace rapt::cuda::sm90 {

// A requantised value is off by at most 2^-10, and meets values of at most 448. So up to this
// product of the softmax's scale and those of q and k, it moves a score by at most 2^-9.
inline constexpr float kMostScaleProduct = 0x1p-8F;
// Up to this shift, a block's largest value keeps all its bits, and others lose under 1% of it.
inline constexpr uint32_t kMostShift = 10;
// A row's scale is no smaller, so that a row of zeros has an ordinary one.
inline constexpr uint32_t kLeastRowScale = ptx::kUnitScale - 40;

// Other CTAs may mark it at any time.
RAPT_DEVICE volatile float& key_scale(const Arguments& arguments, const core::WorkTile& work) {
  return arguments
      .key_scales[int64_t{work.sequence.index} * arguments.job.problem.kv_heads + work.kv_head];
}

// The whole CTA calls this.
RAPT_DEVICE bool is_any_head_marked(const Arguments& arguments) {
  const core::Problem& problem = arguments.job.problem;
  ptx::pdl_trigger_and_wait();
  bool marked = false;
  for (int64_t i = threadIdx.x; i < int64_t{problem.batch} * problem.kv_heads; i += blockDim.x)
    marked |= arguments.key_scales[i] == INFINITY;
  return __syncthreads_or(marked);
}

// By the tile scheduler's warp. A work tile of the other launch's is left with no rows.
template <KernelTraits Traits>
RAPT_DEVICE bool skips(const Arguments& arguments, core::WorkTile& work) {
  if (!Traits.converts() || arguments.key_scales == nullptr) return false;
  bool skipped = false;
  if (lane_id() == 0) {
    skipped = (key_scale(arguments, work) == INFINITY) == Traits.fp8_qk();
    if (skipped) work.queries.end = work.queries.begin;
  }
  return __any_sync(kWholeWarp, skipped);
}

// By the tile scheduler's warp, which knows a work tile long before the converter starts on it.
template <KernelTraits Traits>
RAPT_DEVICE void prefetch_query_scales(const Arguments& arguments, const core::WorkTile& work) {
  if (!Traits.fp8_qk() || arguments.key_scales == nullptr) return;
  const core::Operand& q = arguments.job.problem.q;
#pragma unroll 1
  for (int each = lane_id(); each < Traits.rows(); each += 32) {
    const Row row = find_row(arguments.job, work, each);
    ptx::prefetch_to_l2(scale_bytes(q) +
                        core::query_offset(q.scales, work.sequence, row.head, row.query));
  }
}

// By the converter, with a thread for each row. It shifts Q in its tile.
template <KernelTraits Traits>
RAPT_DEVICE void requantize_queries(const Arguments& arguments, SharedStorage<Traits>& shared,
                                    const core::WorkTile& work, uint32_t at) {
  using Scales = BlockScales<Traits.rows(), Traits.qk_dim>;
  static_assert(Scales::kBlocks * core::kScaleBlock == Traits.qk_dim, "a thread has a whole row");
  Scales scales;
  scales.fetch_for_queries(arguments.job, work, 0);
  const float outer_scales = arguments.job.scale_log2 * key_scale(arguments, work);
  const uint32_t common = max(scales.largest(), kLeastRowScale);
  typename Scales::Packed bytes = scales.packed();
  bool is_coarse = !(outer_scales * __uint_as_float(common << 23) <= kMostScaleProduct);
  shared.row_scales(work)[Scales::row()] = common;

  const auto tile = shared.queries.tile(at);
  shared.queries.consumer_wait(at);
#pragma unroll 1
  for (uint32_t block = 0; block < Scales::kBlocks; ++block, bytes >>= 8) {
    const uint32_t own = bytes & 0xFF;
    is_coarse |= own != 0 && own + kMostShift < common;  // a block of zeros has 0
    const uint32_t factors = requantizing_factors(own * 0x10001, common);
    const auto shift = [factors](uint32_t fp8) { return requantize(fp8, factors, factors); };
    const uint32_t first = tile.chunk(Scales::row(), 2 * block);
    const uint4 halves[2] = {ptx::load_shared(first), ptx::load_shared(first ^ 16)};
#pragma unroll
    for (int n = 0; n < 2; ++n)
      ptx::store_shared(first ^ 16 * n, {shift(halves[n].x), shift(halves[n].y), shift(halves[n].z),
                                         shift(halves[n].w)});
  }
  if (is_coarse) key_scale(arguments, work) = INFINITY;
  // Consumers also read these stores themselves, and racecheck lets no lane speak for the others.
  ptx::fence_proxy_async();
  shared.requantized_queries.full(at).arrive();
  __syncwarp();
}

// By a consumer that has waited for the requantised Q. Multiplies its rows' scales in.
template <KernelTraits Traits>
RAPT_DEVICE void take_row_scales(RowScales& scales, SharedStorage<Traits>& shared,
                                 const core::WorkTile& work, int first_row) {
#pragma unroll
  for (int r = 0; r < 2; ++r)
    scales.of[r] *=
        __uint_as_float(shared.row_scales(work)[Fragment::tile_row(first_row, r)] << 23);
}

}  // namespace rapt::cuda::sm90
